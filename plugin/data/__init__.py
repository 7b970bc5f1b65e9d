"""Reading images, splitting them, and serving them to a Trainer."""
