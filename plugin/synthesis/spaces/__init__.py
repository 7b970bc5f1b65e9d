"""The public spaces in which images are compared."""
