"""Resolves a recipe against the files as they are now."""
