"""Writes a model as a plain transformers folder."""

from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from torch import nn
from transformers import AutoTokenizer, GenerationConfig

from lm_assets.errors import UserError
from lm_assets.models.export.checkpoint import FORMATS, save_checkpoint, stored_format, untie
from lm_assets.models.export.tokenizer_files import save_tokenizer
from lm_assets.models.loading import fit_vocabulary, load_plain, load_result
from lm_assets.recipe.schema import Model

_CPU = torch.device("cpu")


@torch.no_grad()
def save_merged(
    base: Path,
    trained: Path,
    source: Model,
    added: list[str],
    probe: str,
    number_format: str,
    tokenizer_folder: Path,
    folder: Path,
) -> dict[str, Any]:
    """Folds an adapter into its base, or a shared-weight Llama into a plain one. The sums are in fp32."""
    trusted = source.trust_remote_code
    tokenizer = AutoTokenizer.from_pretrained(trained, trust_remote_code=trusted)
    ids = torch.tensor([tokenizer.encode(probe)[:64]])
    model = load_result(base, trained, source, tokenizer, added, torch.float32, _CPU).eval()
    before = model(input_ids=ids, use_cache=False).logits
    if not isinstance(model, PeftModel):
        model = model.to_llama()
    elif not getattr(model, "is_loaded_in_4bit", False):
        model = model.merge_and_unload()
    else:
        # The adapter was trained against the rounded weights, so it is added to those.
        model = load_plain(base, torch.float32, trusted, quantize=source.quantize)
        fit_vocabulary(model, tokenizer, added)
        model = PeftModel.from_pretrained(model, trained).merge_and_unload()
    dtype = stored_format(base) if number_format == "base" else FORMATS[number_format]
    rounded = _round(model, dtype, keep_vectors=number_format == "base")
    drift = float((model.eval()(input_ids=ids, use_cache=False).logits - before).abs().max())
    for tensor in rounded:
        tensor.data = tensor.data.to(dtype)
    if not torch.equal(model.get_input_embeddings().weight, model.get_output_embeddings().weight):
        untie(model)  # Loading would replace the trained head with the embedding.
    model.generation_config = GenerationConfig.from_pretrained(trained)
    parameters = save_checkpoint(model, base, folder, trusted)
    save_tokenizer(tokenizer, tokenizer_folder, folder)
    return {"parameters": parameters, "logit_drift": drift, "dtype": str(dtype).removeprefix("torch.")}


def _round(model: nn.Module, dtype: torch.dtype, keep_vectors: bool) -> list[torch.Tensor]:
    """Gives the tensors that now hold only values of `dtype`.

    Publishers keep some vectors in fp32, such as a router's bias. They are those that rounding would change.
    """
    rounded = []
    for name, tensor in model.state_dict(keep_vars=True).items() if dtype != torch.float32 else ():
        if not tensor.is_floating_point():
            continue
        narrow = tensor.to(dtype)
        if (narrow.isinf() & tensor.isfinite()).any():
            raise UserError(f"merged.dtype: {name} is too large for that format; set `bf16` or `fp32`.")
        if not (keep_vectors and tensor.ndim < 2 and not torch.equal(narrow.to(tensor.dtype), tensor)):
            rounded.append(tensor.copy_(narrow))
    return rounded
