"""What differs between architectures. Most of it is found by general rules, so most need no entry."""
