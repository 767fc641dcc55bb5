"""From a recipe's sources to files, and from a file to its rows."""
