"""Linear layers for generating on a CPU, where a pass has few rows and the weights do not change."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.functional import linear

from lm_assets.models.hardware.precision import torch_dtype
from lm_assets.models.kernels.fused_blocks import block_part
from lm_assets.models.kernels.fused_lora import Projections, fusable
from lm_assets.models.network import Network

# For this many rows or fewer, MKL takes a fifth to a third less time with the weight as the left factor.
_FEW_ROWS = 64


@contextmanager
def decoding_layers(network: Network) -> Iterator[None]:
    """Uses the faster layers meanwhile. No weight may change within it, and no gradient be taken."""
    modules = network.model.modules() if network.device.type == "cpu" and not network.sharded else ()
    dtype = torch_dtype(network.precision)
    forwards = {module: forward for module in modules if (forward := _forward(module, dtype))}
    originals = {module: vars(module).get("forward") for module in forwards}
    for module, forward in forwards.items():
        module.forward = forward
    try:
        yield
    finally:
        for module, original in originals.items():
            del module.forward
            if original:
                module.forward = original


def _forward(module: Any, dtype: torch.dtype) -> Callable[[torch.Tensor], torch.Tensor] | None:
    in_fp32 = dtype == torch.float32
    if type(module) is nn.Linear:
        return partial(_project, module, None) if in_fp32 and "forward" not in vars(module) else None
    if block_part(module) == "MLP":  # The fused one would not call its layers.
        return partial(type(module).forward, module)
    if fusable(module) and module.weight.dtype == dtype and (projection := Projections(module)).active:
        down, up = (factor.detach() for factor in projection.factors)
        factors = down.to(dtype), (up * projection.scales[0]).to(dtype)
        return partial(_project if in_fp32 else _project_16_bit, module.base_layer, factors)
    return None


def _project_16_bit(base: Any, factors: tuple[torch.Tensor, torch.Tensor], x: torch.Tensor) -> torch.Tensor:
    """The large product comes last, as in training. Added after its rounding, a small term would be lost."""
    rows = x.reshape(-1, x.shape[-1]).to(base.weight.dtype)
    output = linear(linear(rows, factors[0]), factors[1], base.bias).addmm_(rows, base.weight.T)
    return output.view(*x.shape[:-1], -1)


def _project(base: Any, factors: tuple[torch.Tensor, torch.Tensor] | None, x: torch.Tensor) -> torch.Tensor:
    rows = x.reshape(-1, x.shape[-1])
    output = (base.weight @ rows.T).T.contiguous() if len(rows) <= _FEW_ROWS else rows @ base.weight.T
    if factors:
        output.addmm_(rows @ factors[0].T, factors[1].T)
    if base.bias is not None:
        output += base.bias
    return output.view(*x.shape[:-1], -1)
