"""Loading, adapting and saving models."""
