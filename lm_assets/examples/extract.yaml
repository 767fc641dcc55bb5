# Turns a coffee order into JSON that always fits a schema. The sample is model-written.
model:
  name: HuggingFaceTB/SmolLM2-135M
data:
  sources: [bundled:order_objects.jsonl]
  validation: 40
output:
  schema: bundled:order.schema.json
