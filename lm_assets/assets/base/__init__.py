"""The models that a recipe starts from or consults: its base, teachers and judges."""
