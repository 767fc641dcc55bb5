"""From source files to the training set."""
