"""Linear layers for generating, where a pass has few rows and the weights do not change.

An adapter is not merged into its base. That would take a second copy of the weights, cannot be done in 4
bits, and in 16 would round a young adapter away. Layers that share an input share their adapters' products.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from peft.tuners import lora
from peft.tuners.lora.variants import DoraLinearVariant
from peft.utils.integrations import dequantize_module_weight
from torch import nn
from torch.nn.functional import pad
from transformers.pytorch_utils import Conv1D

from lm_assets.inference.decoding_experts import ALIGNED, bare_weight_forwards, is_active
from lm_assets.models.families.structure import language_modules
from lm_assets.models.hardware.precision import torch_dtype
from lm_assets.models.kernels.fused_blocks import block_part
from lm_assets.models.network import Network

# For this many rows or fewer, MKL takes a fifth to a third less time with the weight as the left factor.
_FEW_ROWS = 64
_SAME_INPUT = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))


@contextmanager
def decoding_layers(network: Network) -> Iterator[None]:
    """Uses the faster layers meanwhile. No weight may change within it, and no gradient be taken."""
    with torch.no_grad(), torch.autocast(network.device.type, enabled=False):
        forwards = {} if network.sharded else _forwards(network.model, torch_dtype(network.precision))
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


def _forwards(model: Any, dtype: torch.dtype) -> dict[Any, Callable[..., Any]]:
    forwards = bare_weight_forwards(model)
    for module in language_modules(model).values():  # A tower must give the features that it stores.
        adapted = {name: layer for name, layer in module.named_children() if _supported(layer, dtype)}
        groups = [[adapted.pop(name) for name in names if name in adapted] for names in _SAME_INPUT]
        for layers in filter(None, groups + [[layer] for layer in adapted.values()]):
            group = _AdaptedLayers(layers, dtype)
            forwards |= {layer: partial(group.output, at) for at, layer in enumerate(layers)}
        if block_part(module) == "MLP":  # The fused one would not call its layers.
            forwards[module] = partial(type(module).forward, module)
        elif type(module) is nn.Linear and "forward" not in vars(module) and _uses_mkl(module.weight, dtype):
            forwards[module] = partial(_plain_output, module)
    return forwards


def _supported(layer: Any, dtype: torch.dtype) -> bool:
    """Whether it is LoRA or DoRA on an ordinary or a 4-bit layer."""
    if not (isinstance(layer, lora.LoraLayer) and type(layer).__name__ in ("Linear", "Linear4bit")):
        return False
    base, variants = layer.base_layer, layer.lora_variant.values()
    ordinary = type(base) in (nn.Linear, Conv1D) and base.weight.dtype == dtype
    known = all(type(variant) is DoraLinearVariant for variant in variants)
    return (ordinary or hasattr(base.weight, "quant_state")) and known and is_active(layer)


def _uses_mkl(weight: torch.Tensor, dtype: torch.dtype) -> bool:
    return weight.is_cpu and dtype == torch.float32


def _plain_output(layer: Any, x: torch.Tensor) -> torch.Tensor:
    rows = x.reshape(-1, x.shape[-1])
    output = (layer.weight @ rows.T).T.contiguous() if len(rows) <= _FEW_ROWS else rows @ layer.weight.T
    if layer.bias is not None:
        output += layer.bias
    return output.view(*x.shape[:-1], -1)


class _AdaptedLayers:
    """Adapted layers on one input. Their adapters are one pair of matrices, the second block-diagonal."""

    def __init__(self, layers: list[Any], dtype: torch.dtype) -> None:
        self._bases, self._dtype = [layer.base_layer for layer in layers], dtype
        downs = [layer.lora_A["default"].weight for layer in layers]
        ups = [layer.lora_B["default"].weight * layer.scaling["default"] for layer in layers]
        filler = -sum(map(len, downs)) % ALIGNED
        self._down = pad(torch.cat(downs), (0, 0, 0, filler)).to(dtype).T
        self._up = pad(torch.block_diag(*ups), (0, filler)).to(dtype).T
        self._edges = list(accumulate(map(len, ups)))[:-1]
        self._quantized = any(hasattr(base.weight, "quant_state") for base in self._bases)
        self._weights = [base.weight if type(base) is Conv1D else base.weight.T for base in self._bases]
        """Each as (inputs, outputs)."""
        self._bias = self._scale = self._shift = None
        if any(base.bias is not None for base in self._bases):
            pairs = zip(self._bases, ups, strict=True)
            self._bias = torch.cat([up.new_zeros(len(up)) if b.bias is None else b.bias for b, up in pairs])
            self._bias = self._bias.to(dtype)
        if any(layer.lora_variant for layer in layers):
            self._scale = torch.cat([*map(_dora_scale, layers, downs, ups)])
            self._shift = None if self._bias is None else self._bias * (1 - self._scale)  # It is not scaled.
        self._input: torch.Tensor | None = None
        self._unclaimed: dict[int, torch.Tensor] = {}

    def output(self, at: int, x: torch.Tensor) -> torch.Tensor:
        """One layer's output. The first layer that is given an input computes them all."""
        if x is not self._input or at not in self._unclaimed:
            outputs = self._compute(x.reshape(-1, x.shape[-1]).to(self._dtype)).view(*x.shape[:-1], -1)
            self._unclaimed = dict(
                enumerate(outputs.tensor_split(self._edges, -1) if self._edges else [outputs])
            )
        output = self._unclaimed.pop(at)
        self._input = x if self._unclaimed else None
        return output

    def _compute(self, rows: torch.Tensor) -> torch.Tensor:
        low_rank, bias = rows @ self._down, self._bias
        if self._quantized:
            output = _side_by_side([base(rows) for base in self._bases]).addmm_(low_rank, self._up)
        elif _uses_mkl(rows, self._dtype) and 1 < len(rows) <= _FEW_ROWS:
            columns = rows.T
            output = _side_by_side([(weight.T @ columns).T for weight in self._weights])
            output = (output if bias is None else output.add_(bias)).addmm_(low_rank, self._up)
        else:  # The large product comes last, as in training. Added after its rounding, a small term is lost.
            output = low_rank @ self._up if bias is None else torch.addmm(bias, low_rank, self._up)
            for part, weight in zip(output.tensor_split(self._edges, 1), self._weights, strict=True):
                part.addmm_(rows, weight)
        if self._scale is None:
            return output
        if self._shift is None:
            return output.mul_(self._scale)
        return torch.addcmul(self._shift, output, self._scale, out=output)


def _side_by_side(parts: list[torch.Tensor]) -> torch.Tensor:
    return torch.cat(parts, 1) if len(parts) > 1 else parts[0].contiguous()


def _dora_scale(layer: Any, down: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    """DoRA's factor for each output, in fp32: its magnitude over the length of its adapted weights."""
    weight = dequantize_module_weight(layer.base_layer)
    weight = weight.T if type(layer.base_layer) is Conv1D else weight
    lengths = torch.addmm(weight.float(), up.float(), down.float()).norm(dim=1)
    return layer.lora_magnitude_vector["default"].weight / lengths
