"""From source files to the tokens of a step."""
