"""What a run holds in memory, and the means by which it keeps within a limit."""
