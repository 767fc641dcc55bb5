"""The trained model's scores, and the stored steps that lead to them."""
