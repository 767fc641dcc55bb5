"""One module per asset: what its result depends on, and how to build it."""
