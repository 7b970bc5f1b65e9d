"""A trained model as a folder that others can use, and predictions from such a folder."""
