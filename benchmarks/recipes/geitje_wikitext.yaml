extends: geitje
model: {name: HuggingFaceTB/SmolLM2-135M}
data:
  sources: [data/wikitext2/valid.txt]
  validation: 40
  max_length: 512
train:
  tokens: 20480
  batch_size: 2
  learning_rate: 1e-4
  gradient_checkpointing: false
  checkpoint_every: 20
  validate_every: 20
tracking: {trackers: []}
