"""Chooses the layers that get an adapter."""

import re
from collections.abc import Iterable
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from lm_assets.errors import UserError
from lm_assets.models.families.family import family
from lm_assets.models.families.layer_names import is_within
from lm_assets.models.families.structure import BareWeight, expert_weights, language_modules
from lm_assets.recipe.schema import Adapter
from lm_assets.recipe.spelling import did_you_mean


def linear_layers(model: Any) -> dict[str, Any]:
    """The language model's linear layers, but not the head: merging into a tied one changes the embedding."""
    head = model.get_output_embeddings()
    return {
        name: module
        for name, module in language_modules(model).items()
        if isinstance(module, nn.Linear | Conv1D) and module is not head
    }


def widths(layer: Any) -> tuple[int, int]:
    """A linear layer's input width and output width."""
    return (layer.nx, layer.nf) if isinstance(layer, Conv1D) else (layer.in_features, layer.out_features)


def target_layers(model: Any, adapter: Adapter) -> dict[str, Any]:
    """The linear layers that get an adapter, by name, and then each `BareWeight` by its parameter's name."""
    if model.config.model_type == "shared_llama":
        raise UserError("model: an adapter cannot go on shared weights; name the recipe's merged_model.")
    modules, barred = language_modules(model), family(model.config.get_text_config().model_type).unadaptable
    layers = {name: layer for name, layer in linear_layers(model).items() if not is_within(name, barred)}
    layers |= expert_weights(modules)
    matching("also_train", adapter.also_train, modules)
    matching("ignore", adapter.ignore, dict(model.named_modules()) | layers)
    chosen = _named(adapter.targets, layers) if adapter.targets else set(layers)
    left_out = (*adapter.ignore, *adapter.also_train)
    targets = {
        name: layer for name, layer in layers.items() if name in chosen and not is_within(name, left_out)
    }
    if not targets:
        raise UserError("adapter.targets: no layer is left after `ignore` and `also_train`; remove some.")
    return targets


def only_linear(targets: dict[str, Any]) -> dict[str, Any]:
    return {name: layer for name, layer in targets.items() if not isinstance(layer, BareWeight)}


def _named(suffixes: Iterable[str], layers: dict[str, Any]) -> set[str]:
    """The layers that the suffixes name, or whose module they name. Experts also have a dense MLP's names."""
    aliases = {name: {name} for name in layers}
    for name in layers.keys() - only_linear(layers).keys():
        aliases[name] = {re.sub("gate_up", part, name.removesuffix(".weight")) for part in ("gate", "up")}
        aliases[name].add(name.removesuffix(".weight"))
    chosen = set()
    for suffix in suffixes:
        matches = {name for name in layers if any(f".{x}".endswith(f".{suffix}") for x in aliases[name])}
        matches = matches or {name for name in layers if is_within(name, [suffix])}
        chosen |= matches or matching("targets", [suffix], set().union(*aliases.values()))
    return chosen


def matching(key: str, suffixes: Iterable[str], names: Iterable[str]) -> set[str]:
    matched = set()
    for suffix in suffixes:
        matches = {name for name in names if f".{name}".endswith(f".{suffix}")}
        if not matches:
            endings = sorted({name.rpartition(".")[2] for name in names if name and not name[-1].isdigit()})
            advice = " To train the head or embeddings, use `adapter.also_train`." if key == "targets" else ""
            raise UserError(
                f"adapter.{key}: `{suffix}` matches no layer{did_you_mean(suffix, endings) or '.'} "
                f"The layers are {', '.join(endings)}.{advice}"
            )
        matched |= matches
    return matched
