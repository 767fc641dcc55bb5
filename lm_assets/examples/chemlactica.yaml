# ChemLactica: a tiny Gemma pretrained from scratch on tagged molecules. The sample is model-written.
extends: chemlactica
model:
  name: HuggingFaceTB/SmolLM2-135M # Only its tokenizer is used.
  config:
    model_type: gemma
    num_hidden_layers: 2
    hidden_size: 128
    intermediate_size: 512
    num_attention_heads: 4
    num_key_value_heads: 1
    head_dim: 32
data:
  sources: [bundled:compounds.jsonl]
  max_length: 256
  validation: 24
train:
  learning_rate: 3e-3
