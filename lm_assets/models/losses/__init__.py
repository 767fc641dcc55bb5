"""The losses that run the model's head."""
