"""One module for each kind of asset, and the list of them in `kinds`."""
