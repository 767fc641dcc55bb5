"""The trained model, and what is computed for its training alone."""
