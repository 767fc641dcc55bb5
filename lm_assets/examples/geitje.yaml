# GEITje: continued pretraining on plain text. The sample is model-written.
extends: geitje
model:
  name: HuggingFaceTB/SmolLM2-135M
data:
  sources: [bundled:forecasts.jsonl]
  max_length: 128
  validation: 24
train:
  tokens: 6144
  batch_size: 4
  learning_rate: 1e-4
  optimizer: adamw # The preset's adamw_8bit needs bitsandbytes.
  gradient_checkpointing: false
  checkpoint_every: 50
  validate_every: 6
tracking:
  trackers: []
