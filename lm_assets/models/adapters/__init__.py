"""Adapters: putting them on a model, pruning them and saving them."""
