"""What `FID` and `Leakage` take from a Trainer, and hand to its loggers."""
