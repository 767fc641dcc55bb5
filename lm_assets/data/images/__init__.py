"""From the images that rows name to the placeholders that stand for them among the tokens."""
