# Four adapters on the same tokens. A seed sets the order of examples, which the four share.
model: {name: HuggingFaceTB/SmolLM2-135M}
data:
  sources: [data/gsm8k/train.jsonl]
  max_length: 512
  validation: 64
adapter: {rank: 16, alpha: 16, train_end_of_turn: false}
train: {steps: 24, batch_size: 4, warmup: 2, schedule: cosine, betas: [0.9, 0.999]}
sweep:
  train.seed: [0, 1, 2]
  adapter:
    - {init: default}
    - {init: eva, eva: {tokens: 16384, precondition: false}}
    - {init: pissa}
    - {type: dora, init: default}
  train.learning_rate: [1e-3, 4e-3]
