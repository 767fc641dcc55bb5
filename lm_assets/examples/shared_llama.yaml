# A tiny shared-weight Llama pretrained from scratch. The sample is model-written.
extends: shared_llama
model:
  name: HuggingFaceTB/SmolLM2-135M # Only its tokenizer is used.
  config:
    model_type: shared_llama # `llama` gives its unshared twin.
    num_hidden_layers: 4
    hidden_size: 128
    intermediate_size: 512
    num_attention_heads: 4
    num_key_value_heads: 2
data:
  sources: [bundled:forecasts.jsonl]
  max_length: 128
  validation: 24
train:
  steps: 100
  batch_size: 4
  learning_rate: 3e-3
  warmup: 10
  validate_every: 25
tracking:
  trackers: []
