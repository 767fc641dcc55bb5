# Explained Variance Adaptation (arXiv 2410.07170), with the settings of its published runs.
data:
  max_length: 512
  template: metamath
  bos: always
adapter:
  type: lora
  rank: 16
  alpha: 1
  init: eva
  eva:
    rho: 2
    metric: ratio
    alpha_scaling: constant
    precondition: false
    batch_size: 16
    convergence: 0.99
    tokens: 65536
    seed: 42
train:
  epochs: 1
  batch_size: 8
  learning_rate: 5e-4
  schedule: cosine
  warmup: 0.03
  betas: [0.9, 0.999]
  seed: 42
