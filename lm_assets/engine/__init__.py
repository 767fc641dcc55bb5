"""Resolves recipes into a graph and builds it. Nothing here names a particular asset."""
