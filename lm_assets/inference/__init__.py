"""Generating and scoring with a model. Nothing here needs a job."""
