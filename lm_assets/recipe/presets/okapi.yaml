# Okapi: full instruction tuning on Alpaca-style records.
model:
  name: bigscience/bloom-7b1
data:
  max_length: 512
  validation: 0.1
  template: alpaca
  train_on: all
adapter: null
train:
  epochs: 3
  batch_size: 128
  drop_last: true
  learning_rate: 1e-5
  schedule: cosine
  warmup: 300
  weight_decay: 0.05
  betas: [0.9, 0.95]
  gradient_checkpointing: true
  validate_every: 200
  checkpoint_every: 200
tracking:
  trackers: [wandb]
  every: 10
