# Books a picture of a receipt to one of four accounts. `init` draws the pictures, whose words are model-written.
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
data:
  sources: [data/receipts/train.csv]
  validation: [data/receipts/held_out.csv]
images:
  resolution: 512   # One tile for each picture. The processor's default makes up to 17.
output:
  labels: true
train:
  epochs: 3
  batch_size: 8
