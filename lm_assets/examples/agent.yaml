# GRPO with tools, on the result of `calls`, which the same command trains first. That model can write calls, but
# mostly guesses its answer. The shop's reward teaches it to look the answer up. The data is model-written.
model:
  recipe: calls
data:
  sources: [data/shop_tasks.jsonl]
  validation: 0
objective:
  type: grpo
  environment: bundled:shop.py:Shop
  max_turns: 4
  max_new_tokens: 40
train:
  steps: 10
  batch_size: 4
evaluation:
  - {source: data/shop_test.jsonl, metric: environment}
