"""The recipes that `lm-assets init --example` writes, and the code that draws their pictures."""
