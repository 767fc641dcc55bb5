"""What a model is asked, and how its answers are scored. Nothing here loads a model."""
