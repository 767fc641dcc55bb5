"""Brings what earlier releases stored up to date. Only the opening of a recipe or of a store imports this."""
