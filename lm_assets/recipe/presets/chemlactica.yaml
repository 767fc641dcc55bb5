# ChemLactica: pretraining from scratch on tagged molecules.
model:
  name: google/gemma-2b
  init: random
data:
  format: chemlactica
  max_length: 2048
  validation: 0
  attention: block
  bos: never
  separator: bos
adapter: null
train:
  steps: 100
  batch_size: 2
  learning_rate: 5e-5
  schedule: linear
  warmup: 0
  checkpoint_every: 10
