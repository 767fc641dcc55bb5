# DPO on the result of `tickets`, which the same command trains first. Each pair has a coffee order's right
# ticket, and one with a wrong field. The sample is model-written.
model:
  recipe: tickets
data:
  sources: [bundled:order_pairs.jsonl]
  validation: 32
objective:
  type: dpo
  beta: 0.1
adapter:
  init: default
train:
  steps: 16
  batch_size: 8
  learning_rate: 2e-4
