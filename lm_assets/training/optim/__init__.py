"""The optimizer, its schedule and its learning rate."""
