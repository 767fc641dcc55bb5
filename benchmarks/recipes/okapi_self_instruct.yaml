extends: okapi
model: {name: HuggingFaceTB/SmolLM2-135M}
data:
  sources: [data/self_instruct/alpaca_format.json]
train:
  steps: 12
  batch_size: 8
  learning_rate: 1e-4
  warmup: 2
  gradient_checkpointing: false
tracking: {trackers: []}
