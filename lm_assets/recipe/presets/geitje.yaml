# GEITje: continued pretraining. The batch is the original's 8 devices x 2 blocks x 8 accumulations.
model:
  name: mistralai/Mistral-7B-v0.1
data:
  max_length: 8192
  validation: 0.001
  attention: block
  bos: always
adapter: null
train:
  tokens: 10000000000
  batch_size: 128
  optimizer: adamw_8bit
  learning_rate: 2e-5
  schedule: cosine
  warmup: 0.1
  gradient_checkpointing: true
  checkpoint_every: 0.041666667 # A 24th of the run.
  validate_every: 0.020833334 # A 48th.
  seed: 42
tracking:
  trackers: [tensorboard, wandb]
