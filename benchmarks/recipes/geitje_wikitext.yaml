extends: geitje
model: {name: HuggingFaceTB/SmolLM2-135M}
data:
  sources: [data/wikitext2/valid.txt]
  validation: 100
  max_length: 512
train:
  tokens: 61440
  batch_size: 4
  learning_rate: 1e-4
  gradient_checkpointing: false
  checkpoint_every: 30
  validate_every: 30
tracking: {trackers: []}
