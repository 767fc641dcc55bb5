"""Finds stored models by name, loads them, and keeps their tags and variants."""
