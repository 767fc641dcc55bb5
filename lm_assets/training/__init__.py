"""The worker process and its one training loop."""
