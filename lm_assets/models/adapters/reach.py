"""Leaves out the targets that an adapter could not train, and says which."""

import re
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from lm_assets.errors import UserError
from lm_assets.models import fallbacks
from lm_assets.models.batches import lay_out
from lm_assets.models.families.parts import BareWeight
from lm_assets.models.network import Network
from lm_assets.models.targets import only_linear
from lm_assets.recipe.schema import Adapter


def trainable_targets(network: Network, targets: dict[str, Any], adapter: Adapter) -> dict[str, Any]:
    if adapter.type in ("dora", "adalora") and len(linear := only_linear(targets)) < len(targets):
        fallbacks.note("adapter on the experts", f"peft has no {adapter.type} for them, so they stay frozen")
        targets = linear
    if idle := _idle(network, targets):
        kinds = ", ".join(sorted({re.sub(r".*\.\d+\.", "", name) for name in idle}))
        fallbacks.note(f"adapter on {len(idle):,} layers", f"one would get no gradient there ({kinds})")
    if len(idle) == len(targets):
        raise UserError("adapter.targets: none of them can be trained in this model; name others.")
    return {name: layer for name, layer in targets.items() if name not in idle}


def _idle(network: Network, targets: dict[str, Any]) -> set[str]:
    """Those whose weights are read directly or not at all, or whose output is not differentiated.

    The kernels of training may read a weight that those of scoring do not, so the probe is a training step.
    """
    markers = {name: torch.zeros((), device=network.device, requires_grad=True) for name in targets}
    unfit: set[str] = set()

    def mark(name: str, _: Any, __: Any, output: Any) -> Any:
        if torch.is_tensor(output):
            return output + markers[name].to(output.dtype)
        if not isinstance(targets[name], BareWeight):  # A router, which is a linear layer only by descent.
            unfit.add(name)
            return output
        return tuple(
            mark(name, _, __, x) if torch.is_tensor(x) and x.is_floating_point() else x for x in output
        )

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
            return set(targets)
        gradients = torch.autograd.grad(total, list(markers.values()), allow_unused=True)
    unreached = {name for name, gradient in zip(markers, gradients, strict=True) if gradient is None}
    # An expert that is a module of its own may just have been sent none of the probe's tokens.
    return unfit | {name for name in unreached if not re.search(r"experts\.(\w+_)?\d+\.", name)}
