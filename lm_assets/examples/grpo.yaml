# GRPO: the model answers each sum eight times, and learns from the better answers. The sample is model-written.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  sources: [bundled:sums.jsonl]
  validation: 8
objective:
  type: grpo
  rewards: ["bundled:sums_rewards.py:right", "bundled:sums_rewards.py:short"]
  max_new_tokens: 12
adapter:
  init: default
train:
  steps: 12
  batch_size: 4
  learning_rate: 5e-4
tracking:
  trackers: []
