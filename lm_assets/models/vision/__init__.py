"""From a sequence's images to the language model's embeddings, positions and attention."""
