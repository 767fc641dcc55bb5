"""Samples answers from the model in training, and keeps them."""
