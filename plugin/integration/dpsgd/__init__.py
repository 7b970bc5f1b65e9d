"""DP-SGD inside a Trainer, on an unedited module."""
