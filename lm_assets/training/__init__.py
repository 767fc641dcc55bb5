"""The one training loop, with its optimizers, checkpoints and trackers."""
