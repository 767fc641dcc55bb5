"""bitsandbytes' 4-bit linear layers. It is imported only for a model that has some."""

from copy import copy
from functools import partial
from typing import Any

import torch
from torch.nn.functional import linear


def is_4bit(layer: Any) -> bool:
    return f"{type(layer).__module__}.{type(layer).__name__}" == "bitsandbytes.nn.modules.Linear4bit"


def dequantized(layer: Any) -> torch.Tensor:
    """The layer's weight, as (outputs, inputs)."""
    from bitsandbytes.functional import dequantize_4bit

    state = layer.weight.quant_state
    if not _has_blocks_across_rows(layer):
        return dequantize_4bit(layer.weight.data, state)
    (as_one_row := copy(state)).shape = torch.Size([1, state.shape.numel()])
    return dequantize_4bit(layer.weight.data, as_one_row).view(state.shape)


def prepare_4bit_layers(model: Any) -> None:
    for layer in filter(is_4bit, model.modules()):
        # bitsandbytes would repack the weights at the first validation, in a form with no backward pass.
        layer.support_avx512bf16_for_cpu = False
        layer.compute_dtype, layer.compute_type_is_set = model.dtype, True
        if layer.weight.is_cpu and _has_blocks_across_rows(layer):
            layer.forward = partial(_forward, layer)


def _has_blocks_across_rows(layer: Any) -> bool:
    """bitsandbytes' AVX-512 kernel gives such a block's second part the wrong scale."""
    state = layer.weight.quant_state
    return bool(state.shape[-1] % state.blocksize)


def _forward(layer: Any, x: torch.Tensor) -> torch.Tensor:
    return linear(x, dequantized(layer).to(x.dtype), None if layer.bias is None else layer.bias.to(x.dtype))
