"""Linear layers for generating in fp32 on a CPU, where a pass has few rows and the weights stand still."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from lm_assets.models.kernels.fused_blocks import block_part
from lm_assets.models.kernels.fused_lora import Projections, fusable
from lm_assets.models.network import Network

# For this many rows or fewer, MKL takes a fifth to a third less time with the weight as the left factor.
_FEW_ROWS = 64


@contextmanager
def decoding_layers(network: Network) -> Iterator[None]:
    """No weight may change within it, and no gradient be taken."""
    suited = network.device.type == "cpu" and network.precision == "fp32" and not network.sharded
    modules = network.model.modules() if suited else ()
    forwards = {module: forward for module in modules if (forward := _forward(module))}
    usual = {module: vars(module).get("forward") for module in forwards}
    for module, forward in forwards.items():
        module.forward = forward
    try:
        yield
    finally:
        for module, own in usual.items():
            del module.forward
            if own:
                module.forward = own


def _forward(module: Any) -> Callable[[torch.Tensor], torch.Tensor] | None:
    if type(module) is nn.Linear:
        return None if "forward" in vars(module) else partial(_project, module, None)
    if block_part(module) == "MLP":  # The fused one would not call its layers.
        return partial(type(module).forward, module)
    if fusable(module) and (projection := Projections(module)).active:
        down, up = (factor.detach() for factor in projection.factors)
        return partial(_project, module.base_layer, (down, up * projection.scales[0]))
    return None


def _project(base: Any, factors: tuple[torch.Tensor, torch.Tensor] | None, x: torch.Tensor) -> torch.Tensor:
    rows = x.reshape(-1, x.shape[-1])
    output = (base.weight @ rows.T).T.contiguous() if len(rows) <= _FEW_ROWS else rows @ base.weight.T
    if factors:
        output.addmm_(rows @ factors[0].T, factors[1].T)
    if base.bias is not None:
        output += base.bias
    return output.view(*x.shape[:-1], -1)
