"""Explained Variance Adaptation."""
