"""How a step's rows are divided, and laid out as tensors."""
