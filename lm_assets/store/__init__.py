"""Where results lie, and how they are named and published."""
