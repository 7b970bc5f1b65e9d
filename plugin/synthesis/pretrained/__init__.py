"""Private Evolution in the features of public networks."""
