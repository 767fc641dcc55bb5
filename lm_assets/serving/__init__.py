"""Answers from a trained model: over OpenAI's API, or for each row of a file."""
