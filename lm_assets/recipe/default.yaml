# Teaches a small model to turn a coffee order into a ticket. The sample is model-written.
model:
  name: HuggingFaceTB/SmolLM2-135M
data:
  sources:
    - path: bundled:orders.jsonl
  validation: 24
adapter:
  rank: 16
  init: eva
  eva: {tokens: 2048}
train:
  steps: 24
  batch_size: 8
  learning_rate: auto
