"""From records to tokens and a loss mask."""
