# Supervised training, which the `dpo` example starts from. The sample is model-written.
model:
  name: HuggingFaceTB/SmolLM2-135M
data:
  sources: [bundled:orders.jsonl]
  validation: 16
adapter:
  init: default
train:
  steps: 16
  batch_size: 8
