"""Combinations of keys that cannot work, or in which a key would do nothing."""

Fault = tuple[str, str]
"""A key, and what is wrong with it."""

Need = tuple[str, bool, str]
"""A key, whether it has an effect, and what it needs for that."""
