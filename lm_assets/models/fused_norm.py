"""A frozen RMSNorm as one autograd step, which keeps its input and not two fp32 copies of it."""

from functools import partial
from typing import Any

import torch


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Any, weight: Any, epsilon: float) -> torch.Tensor:
        wide = x.float()
        inverse = (wide.square().mean(-1, keepdim=True) + epsilon).rsqrt()
        ctx.save_for_backward(x, weight, inverse)
        return weight * (wide * inverse).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:  # type: ignore[override]
        x, weight, inverse = ctx.saved_tensors
        unit, at_unit = x * inverse, (gradient * weight).float()
        along = (at_unit * unit).mean(-1, keepdim=True)
        return at_unit.addcmul_(unit, along, value=-1).mul_(inverse).to(x.dtype), None, None


def _forward(norm: Any, x: torch.Tensor) -> torch.Tensor:
    return _Norm.apply(x, norm.weight, norm.variance_epsilon)


def fuse_norms(model: Any) -> None:
    """Only for the families whose norm is known to be this one: others differ in small ways."""
    for module in model.modules():
        known = type(module).__name__.removesuffix("RMSNorm") in (
            "Llama",
            "Mistral",
            "Qwen2",
            "Qwen3",
            "Granite",
        )
        if known and not module.weight.requires_grad:
            module.forward = partial(_forward, module)
