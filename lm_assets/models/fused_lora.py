"""A LoRA layer as one autograd step, which saves peft's casts, copies and separate additions."""

from functools import partial
from typing import Any

import torch
from peft.tuners import lora
from torch import nn


class _LoraLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Any, weight: Any, bias: Any, down: Any, up: Any, scale: float) -> torch.Tensor:
        down, up = down.to(weight.dtype), (up * scale).to(weight.dtype)
        narrow = x @ down.T
        ctx.save_for_backward(x, weight, down, up, narrow)
        ctx.scale = scale
        return nn.functional.linear(x, weight, bias).addmm_(narrow, up.T)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:  # type: ignore[override]
        x, weight, down, up, narrow = ctx.saved_tensors
        gradient = gradient.contiguous()
        at_narrow = gradient @ up
        at_x = (gradient @ weight).addmm_(at_narrow, down) if ctx.needs_input_grad[0] else None
        at_up = (narrow.T @ gradient).T.float() * ctx.scale
        return at_x, None, None, (at_narrow.T @ x).float(), at_up, None


def _forward(layer: Any, x: torch.Tensor) -> torch.Tensor:
    base = layer.base_layer
    flat = x.reshape(-1, x.shape[-1]).to(base.weight.dtype)
    factors = layer.lora_A["default"].weight, layer.lora_B["default"].weight
    return _LoraLinear.apply(flat, base.weight, base.bias, *factors, layer.scaling["default"]).view(
        *x.shape[:-1], -1
    )


def fuse_lora(model: Any) -> None:
    """Layers with dropout, DoRA or 4-bit weights keep peft's own forward."""
    for layer in model.modules():
        plain = type(layer) is lora.Linear and type(layer.base_layer) is nn.Linear and not layer.lora_variant
        if plain and isinstance(layer.lora_dropout["default"], nn.Identity):
            layer.forward = partial(_forward, layer)
