"""All of Private Evolution that touches private images."""
