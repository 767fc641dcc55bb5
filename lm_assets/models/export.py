"""Writes a model as a plain transformers folder."""

from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from torch import nn
from transformers import AutoTokenizer, GenerationConfig

from lm_assets.data.chat import ChatTemplate
from lm_assets.models.loading import fit_vocabulary, load_model


def generation_config(model: Any, tokenizer: Any, conversations: bool) -> Any:
    """The model's own, made to stop also at the token that ends a turn in training."""
    config = GenerationConfig.from_dict(model.generation_config.to_dict())
    own = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
    stops = [tokenizer.eos_token_id, *own]
    if conversations:
        marker = ChatTemplate.of(tokenizer).ending[0]
        stops += [
            index
            for token, index in tokenizer.get_added_vocab().items()
            if token.strip() and marker.endswith(token)
        ]
    config.eos_token_id = [stop for stop in dict.fromkeys(stops) if stop is not None]
    config._from_model_config = False
    return config


def save_merged(base: Path, trained: Path, quantize: str, added: list[str], folder: Path) -> dict[str, Any]:
    """Folds an adapter into its base, or a shared-weight Llama into a plain one."""
    cpu, tokenizer = torch.device("cpu"), AutoTokenizer.from_pretrained(trained, trust_remote_code=False)
    if (trained / "adapter_config.json").exists():
        model = load_model(base, torch.float32, cpu, quantize)
        if quantize != "none":
            # The adapter was trained against the rounded weights, so it is added to those.
            rounded, model = model, load_model(base, torch.float32, cpu)
            _copy_rounded(rounded, model)
        fit_vocabulary(model, tokenizer, added)
        model = PeftModel.from_pretrained(model, trained).merge_and_unload()
    else:
        model = load_model(trained, torch.float32, cpu).to_llama()
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if model.config.tie_word_embeddings and not torch.equal(embedding.weight, head.weight):
        model.config.tie_word_embeddings = False  # Loading would replace the trained head with the embedding.
    model.generation_config = GenerationConfig.from_pretrained(trained)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return {"parameters": model.num_parameters()}


def _copy_rounded(rounded: Any, model: Any) -> None:
    from bitsandbytes.functional import dequantize_4bit

    for name, layer in rounded.named_modules():
        if state := getattr(getattr(layer, "weight", None), "quant_state", None):
            weight, plain = dequantize_4bit(layer.weight.data, state).float(), model.get_submodule(name)
            plain.weight.data = weight if isinstance(plain, nn.Linear) else weight.T.contiguous()
