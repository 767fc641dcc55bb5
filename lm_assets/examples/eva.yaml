# EVA: a LoRA that starts from the principal directions of each layer's input. The sample is model-written.
extends: eva
model:
  name: HuggingFaceTB/SmolLM2-135M
data:
  sources: [bundled:orders.jsonl]
  validation: 24
adapter:
  eva: {tokens: 4096}
train:
  steps: 24
  learning_rate: 2e-3
