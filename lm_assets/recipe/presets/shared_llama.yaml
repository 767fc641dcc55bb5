# A Llama whose layers share their matrices, pretrained from scratch, in the shape of Llama-3.2-1B.
model:
  name: meta-llama/Llama-3.2-1B
  init: random
  config:
    model_type: shared_llama
    num_hidden_layers: 16
    hidden_size: 2048
    intermediate_size: 8192
    num_attention_heads: 32
    num_key_value_heads: 8
    tie_word_embeddings: true
    max_position_embeddings: 131072
    rms_norm_eps: 1e-5
    rope_parameters:
      rope_type: llama3
      rope_theta: 500000.0
      factor: 32.0
      low_freq_factor: 1.0
      high_freq_factor: 4.0
      original_max_position_embeddings: 8192
data:
  max_length: 512
  validation: 0.0033
  attention: block
  min_window: 32
adapter: null
train:
  epochs: 1
  batch_size: 128
  learning_rate: 5e-4
  min_learning_rate: 5e-5
  schedule: cosine
  warmup: 500
  weight_decay: 0.1
  validate_every: 1000
  checkpoint_every: 1000
tracking:
  trackers: [wandb]
  every: 200
