"""A recipe's `output`: the labels or the JSON Schema that every answer must fit."""
