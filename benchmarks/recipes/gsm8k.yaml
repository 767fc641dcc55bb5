# Four adapters on the same tokens. A seed sets the order of examples, which the four share.
model: {name: HuggingFaceTB/SmolLM2-135M}
data:
  sources: [data/gsm8k/train.jsonl]
  max_length: 512
  validation: 64
adapter: {rank: 16, alpha: 16}
train: {steps: 24, batch_size: 4, warmup: 2}
sweep:
  train.seed: [0, 1, 2]
  adapter:
    - {init: default}
    - {init: eva, eva: {tokens: 16384}}
    - {init: pissa}
    - {type: dora, init: default}
  train.learning_rate: [1e-3, 4e-3]
