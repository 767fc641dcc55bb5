"""The `lm-assets` command."""
