"""What a rule gives."""

Fault = tuple[str, str]
"""A key, and what is wrong with it."""

Need = tuple[str, bool, str]
"""A key, whether it has an effect, and what it needs for that."""
