# Distillation: a base model learns its instruction-tuned twin's distributions. The sample is model-written.
model:
  name: HuggingFaceTB/SmolLM2-135M
data:
  sources: [bundled:orders.jsonl]
  template: HuggingFaceTB/SmolLM2-135M-Instruct
  validation: 16
objective:
  type: distill
  teacher: HuggingFaceTB/SmolLM2-135M-Instruct
adapter:
  init: default
train:
  steps: 16
  batch_size: 8
tracking:
  trackers: []
