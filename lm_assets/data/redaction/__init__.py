"""Finds what must not be learned in a record's text, and puts a placeholder there."""
