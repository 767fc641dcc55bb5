"""Writes a model as a plain transformers folder."""

from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from torch import nn
from transformers import AutoTokenizer, GenerationConfig

from lm_assets.models.loading import fit_vocabulary, load_model, load_result
from lm_assets.recipe.schema import Model

_CPU = torch.device("cpu")


@torch.no_grad()
def save_merged(
    base: Path, trained: Path, source: Model, added: list[str], probe: str, folder: Path
) -> dict[str, Any]:
    """Folds an adapter into its base, or a shared-weight Llama into a plain one."""
    trusted = source.trust_remote_code
    tokenizer = AutoTokenizer.from_pretrained(trained, trust_remote_code=trusted)
    ids = torch.tensor([tokenizer.encode(probe)[:64]])
    model = load_result(base, trained, source, tokenizer, added, torch.float32, _CPU).eval()
    before = model(input_ids=ids).logits
    if not isinstance(model, PeftModel):
        model = model.to_llama()
    elif source.quantize == "none":
        model = model.merge_and_unload()
    else:
        # The adapter was trained against the rounded weights, so it is added to those.
        rounded, model = model.unload(), load_model(base, torch.float32, _CPU, trusted=trusted)
        _copy_rounded(rounded, model)
        fit_vocabulary(model, tokenizer, added)
        model = PeftModel.from_pretrained(model, trained).merge_and_unload()
    drift = float((model.eval()(input_ids=ids).logits - before).abs().max())
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if model.config.tie_word_embeddings and not torch.equal(embedding.weight, head.weight):
        model.config.tie_word_embeddings = False  # Loading would replace the trained head with the embedding.
    model.generation_config = GenerationConfig.from_pretrained(trained)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return {"parameters": model.num_parameters(), "logit_drift": drift}


def _copy_rounded(rounded: Any, model: Any) -> None:
    from bitsandbytes.functional import dequantize_4bit

    for name, layer in rounded.named_modules():
        if state := getattr(getattr(layer, "weight", None), "quant_state", None):
            weight, plain = dequantize_4bit(layer.weight.data, state).float(), model.get_submodule(name)
            plain.weight.data = weight if isinstance(plain, nn.Linear) else weight.T.contiguous()
