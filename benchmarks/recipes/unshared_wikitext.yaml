extends: shared_wikitext
model:
  config: {model_type: llama}
