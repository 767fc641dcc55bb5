"""A sweep's comparison of its variants, successive halving, and its winner."""
