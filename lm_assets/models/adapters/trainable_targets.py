"""Leaves out the targets that an adapter could not train, and says which."""

import re
from collections import Counter
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from peft import LoraConfig
from peft.utils.transformers_weight_conversion import convert_peft_adapter_state_dict_for_transformers

from lm_assets.errors import UserError
from lm_assets.models import fallbacks
from lm_assets.models.adapters.target_layers import only_linear, widths
from lm_assets.models.batching.batches import lay_out
from lm_assets.models.families.structure import BareWeight
from lm_assets.models.network import Network
from lm_assets.recipe.schema import Adapter


def trainable_targets(network: Network, targets: dict[str, Any], adapter: Adapter) -> dict[str, Any]:
    if adapter.type in ("dora", "adalora") and len(linear := only_linear(targets)) < len(targets):
        fallbacks.note("adapter on the experts", f"peft has no {adapter.type} for them, so they stay frozen")
        targets = linear
    unreached, nonlinear = _probe(network, targets)
    causes = {
        "no gradient reaches them": unreached - set(adapter.targets),  # One that is named in full stays.
        "they subclass `nn.Linear` but compute something else": nonlinear,
        "they share their weights, so it could not be merged": _shared(network.model, only_linear(targets)),
        "peft would not load them again": _renamed_on_load(network.model, only_linear(targets)),
    }
    left_out = {name: cause for cause in causes for name in sorted(causes[cause])}
    for cause in dict.fromkeys(left_out.values()):
        names = (name for name in left_out if left_out[name] == cause)
        kinds = dict.fromkeys(re.sub(r"^.*?\.\d+\.|\.\d+\b", "", name) for name in names)
        fallbacks.note(f"adapter on {', '.join(kinds)}", cause)
    if len(left_out) == len(targets):
        raise UserError("adapter.targets: none of them can be trained in this model; name others.")
    return {name: layer for name, layer in targets.items() if name not in left_out}


def _shared(model: Any, layers: dict[str, Any]) -> set[str]:
    uses = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
    return {name for name, layer in layers.items() if uses[id(layer.weight)] > 1}


def _renamed_on_load(model: Any, layers: dict[str, Any]) -> set[str]:
    """peft renames an adapter's keys by the rules for a checkpoint's, and a rule may match too much."""
    keys = {f"base_model.model.{name}.lora_A.weight": name for name in layers}
    read = convert_peft_adapter_state_dict_for_transformers(
        model, LoraConfig(), dict.fromkeys(keys, torch.zeros(1, 1))
    )
    return {name for key, name in keys.items() if key not in read}


def _probe(network: Network, targets: dict[str, Any]) -> tuple[set[str], set[str]]:
    """The targets that get no gradient, and those whose output is not a linear layer's.

    The kernels of training may read a weight that those of scoring do not, so the probe is a training step.
    """
    markers = {name: torch.zeros((), device=network.device, requires_grad=True) for name in targets}
    nonlinear: set[str] = set()

    def mark(name: str, _: Any, __: Any, output: Any) -> Any:
        def marked(part: Any) -> Any:
            fits = torch.is_tensor(part) and part.is_floating_point()
            return part + markers[name].to(part.dtype) if fits else part

        several, layer = isinstance(output, tuple), targets[name]
        if not isinstance(layer, BareWeight) and (several or output.shape[-1] != widths(layer)[1]):
            nonlinear.add(name)
        return tuple(map(marked, output)) if several else marked(output)

    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng([network.device] if network.device.type == "cuda" else []))
        stack.enter_context(torch.enable_grad())
        stack.callback(network.model.eval)
        for name, layer in targets.items():
            module = layer.module if isinstance(layer, BareWeight) else layer
            stack.enter_context(module.register_forward_hook(partial(mark, name)))
        network.model.train()
        hidden, head = network.decode(lay_out(network.probes[:1], network.packed, network.device))
        if not (total := head(hidden).sum()).requires_grad:
            return set(targets), nonlinear
        gradients = torch.autograd.grad(total, list(markers.values()), allow_unused=True)
    unreached = {name for name, gradient in zip(markers, gradients, strict=True) if gradient is None}
    # An expert that is a separate module may just have been sent none of the probe's tokens.
    return {name for name in unreached if not re.search(r"experts\.(\w+_)?\d+\.", name)}, nonlinear
