"""The recipe schema, its presets and its loader."""
