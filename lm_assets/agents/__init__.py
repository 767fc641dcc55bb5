"""Rollouts: a model answers a row, over several turns where it has tools, and is scored."""
