# Sorts a shop's messages into five labels, each with a confidence. The sample is model-written.
model:
  name: HuggingFaceTB/SmolLM2-135M
data:
  sources: [bundled:support.csv]
  validation: 60
output:
  labels: true
