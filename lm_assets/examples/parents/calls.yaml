# Supervised training, which teaches the `agent` example how a call is written. The data is model-written.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  sources: [data/shop_chats.jsonl]
  validation: 0
  template: chatml   # The model's own template has no place for tools.
train:
  batch_size: 8
