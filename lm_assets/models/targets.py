"""Chooses the layers that get an adapter."""

from collections.abc import Iterable
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from lm_assets.errors import UserError
from lm_assets.recipe.schema import Adapter
from lm_assets.recipe.spelling import nearest


def linear_layers(model: Any) -> dict[str, Any]:
    """All but the output head, which is often the embedding too: merging into it would corrupt both."""
    head = model.get_output_embeddings()
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and module is not head
    }


def widths(layer: Any) -> tuple[int, int]:
    """Input, then output."""
    return (layer.nx, layer.nf) if isinstance(layer, Conv1D) else (layer.in_features, layer.out_features)


def target_layers(model: Any, adapter: Adapter) -> dict[str, Any]:
    if model.config.model_type == "shared_llama":
        raise UserError("model: an adapter cannot go on shared weights; name the recipe's merged_model.")
    layers = linear_layers(model)
    whole = matching("also_train", adapter.also_train, dict(model.named_modules()))
    chosen = matching("targets", adapter.targets, layers) if adapter.targets else set(layers)
    chosen -= matching("ignore", adapter.ignore, dict(model.named_modules()))
    inside = tuple(f"{name}." for name in whole)
    targets = {n: layer for n, layer in layers.items() if n in chosen and not f"{n}.".startswith(inside)}
    if not targets:
        raise UserError("adapter.targets: no layer is left after `ignore` and `also_train`; remove some.")
    return targets


def matching(key: str, suffixes: Iterable[str], names: Iterable[str]) -> set[str]:
    found = set()
    for suffix in suffixes:
        matches = {name for name in names if f".{name}".endswith(f".{suffix}")}
        if not matches:
            endings = sorted({name.rpartition(".")[2] for name in names if name and not name[-1].isdigit()})
            advice = " To train the head or embeddings, use `adapter.also_train`." if key == "targets" else ""
            raise UserError(
                f"adapter.{key}: `{suffix}` matches no layer; did you mean `{nearest(suffix, endings)}`? "
                f"The layers are {', '.join(endings)}.{advice}"
            )
        found |= matches
    return found
