"""A build system for language models."""
