"""From shards to the examples of a step."""
