extends: shared_llama
model:
  name: HuggingFaceTB/SmolLM2-135M # Only its tokenizer is used.
  config:
    model_type: shared_llama
    num_hidden_layers: 4
    hidden_size: 128
    intermediate_size: 512
    num_attention_heads: 4
    num_key_value_heads: 2
data:
  sources: [data/wikitext2/valid.txt]
  validation: 100
  max_length: 128
train:
  steps: 120
  batch_size: 8
  learning_rate: 3e-3
  warmup: 20
tracking: {trackers: []}
