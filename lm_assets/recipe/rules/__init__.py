"""Combinations of keys that cannot work, or in which a key would do nothing."""
