"""A job, its messages, and the process that runs it."""
