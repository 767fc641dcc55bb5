extends: unshared_wikitext
sweep:
  train.learning_rate: [1.5e-3, 3e-3, 6e-3, 1.2e-2]
