"""Generating with a model, and reading its replies. Nothing here needs a job."""
