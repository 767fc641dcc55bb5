# Okapi: instruction tuning of every weight. The sample is model-written.
extends: okapi
model:
  name: HuggingFaceTB/SmolLM2-135M
data:
  sources: [bundled:orders.jsonl]
  validation: 24
train:
  steps: 16
  batch_size: 8
  learning_rate: 2e-4
  warmup: 2
  gradient_checkpointing: false
tracking:
  trackers: []
