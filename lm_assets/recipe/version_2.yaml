# The defaults that `version: 2` changes. A preset's or a recipe's own value takes their place.
data:
  order: tokens
