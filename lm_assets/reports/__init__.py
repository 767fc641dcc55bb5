"""What the commands say about recipes and results."""
