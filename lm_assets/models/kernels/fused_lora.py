"""LoRA layers that share an input, as one autograd step without peft's casts, copies and additions.

Weights are not prepacked, and oneDNN does not replace MKL, since neither is faster in training. In generating
they save a tenth of the products' time in fp32, and up to a quarter of a token's in bf16, but take a second
copy of the weights.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from peft.tuners import lora
from torch import nn
from torch.nn.functional import linear, pad

from lm_assets.models.quantized_linear import dequantized, is_4bit

Tensors = Sequence[torch.Tensor]

# A GPU's fast matrix products need widths that are a multiple of this, and EVA's ranks are not.
_ALIGNED = 8


def fusable(layer: Any) -> bool:
    """Layers with dropout, DoRA or a trained base are not fused."""
    if _is_lora(layer) and not layer.lora_variant:
        return isinstance(layer.lora_dropout["default"], nn.Identity) and fusable(layer.base_layer)
    return is_4bit(layer) or (type(layer) is nn.Linear and not layer.weight.requires_grad)


def _is_lora(layer: Any) -> bool:
    return type(layer) is lora.Linear or (
        type(layer).__module__ == "peft.tuners.lora.bnb" and is_4bit(getattr(layer, "base_layer", None))
    )


def _weight(base: Any) -> torch.Tensor:
    """A 4-bit layer's is expanded for each product, and is not kept."""
    return base.weight if type(base) is nn.Linear else dequantized(base).to(base.compute_dtype)


class Projections:
    """Frozen linear layers on one input, each with or without an adapter."""

    def __init__(self, *layers: Any) -> None:
        self.bases = [getattr(layer, "base_layer", layer) for layer in layers]
        self.adapted = {at: layer for at, layer in enumerate(layers) if layer is not self.bases[at]}
        self.ranks = [layer.r["default"] for layer in self.adapted.values()]
        self.scales = [layer.scaling["default"] for layer in self.adapted.values()]
        self.widths = [rank + -rank % _ALIGNED for rank in self.ranks]

    @property
    def active(self) -> bool:
        """False while peft has the adapter disabled, or merged into its base."""
        return not any(layer.disable_adapters or layer.merged_adapters for layer in self.adapted.values())

    def __call__(self, x: torch.Tensor) -> list[torch.Tensor]:
        outputs = _Project.apply(self, self.flat(x), *self.factors)
        return [output.view(*x.shape[:-1], -1) for output in outputs]

    def flat(self, x: torch.Tensor) -> torch.Tensor:
        base = self.bases[0]
        return x.reshape(-1, x.shape[-1]).to(
            base.weight.dtype if type(base) is nn.Linear else base.compute_dtype
        )

    @property
    def factors(self) -> list[torch.Tensor]:
        """Each adapter's A, then each one's B."""
        return [
            getattr(layer, x)["default"].weight
            for x in ("lora_A", "lora_B")
            for layer in self.adapted.values()
        ]

    def forward(self, x: torch.Tensor) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """The outputs, and what the gradients need besides `x`."""
        outputs, saved = {}, []
        if count := len(self.adapted):
            factors = self.factors
            down = torch.cat([_aligned(factor, 0) for factor in factors[:count]]).to(x.dtype)
            ups = [
                _aligned((f * s).to(x.dtype), 1) for f, s in zip(factors[count:], self.scales, strict=True)
            ]
            low_rank = x @ down.T
            saved = [low_rank, down, *ups]
            for at, part, up in zip(self.adapted, low_rank.split(self.widths, 1), ups, strict=True):
                # The large product comes last, since it has time to spare for reading what it adds to.
                outputs[at] = linear(part, up, self.bases[at].bias).addmm_(x, _weight(self.bases[at]).T)
        return [
            outputs[at] if at in outputs else linear(x, _weight(base), base.bias)
            for at, base in enumerate(self.bases)
        ], saved

    def low_rank_grad(self, saved: Tensors, gradients: Tensors) -> torch.Tensor | None:
        parts = [gradients[at] @ up for at, up in zip(self.adapted, saved[2:], strict=True)]
        return (torch.cat(parts, 1) if len(parts) > 1 else parts[0]) if parts else None

    def input_grad(
        self, saved: Tensors, gradients: Tensors, grad_low_rank: torch.Tensor | None
    ) -> torch.Tensor:
        total = None if grad_low_rank is None else grad_low_rank @ saved[1]
        for gradient, base in zip(gradients, self.bases, strict=True):
            total = gradient @ _weight(base) if total is None else total.addmm_(gradient, _weight(base))
        assert total is not None
        return total

    def factor_grads(
        self, x: torch.Tensor, saved: Tensors, gradients: Tensors, grad_low_rank: torch.Tensor | None
    ) -> list[torch.Tensor]:
        if grad_low_rank is None:
            return []
        grad_down, downs, ups = (grad_low_rank.T @ x).float(), [], []
        starts = accumulate([0, *self.widths])
        layers = zip(self.adapted, self.ranks, self.widths, self.scales, starts, strict=False)
        for at, rank, width, scale, start in layers:
            downs.append(grad_down[start : start + rank])
            grad_up = (saved[0][:, start : start + width].T @ gradients[at])[:rank].T
            wide = grad_up.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
            ups.append(wide.mul_(scale))
        return downs + ups


def _aligned(factor: torch.Tensor, dimension: int) -> torch.Tensor:
    extra = -factor.shape[dimension] % _ALIGNED
    return pad(factor, (0, extra) if dimension else (0, 0, 0, extra)) if extra else factor


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, group: Projections, x: torch.Tensor, *factors: torch.Tensor) -> Any:
        outputs, saved = group.forward(x)
        ctx.group = group
        ctx.save_for_backward(x, *saved)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *arriving: torch.Tensor) -> tuple[Any, ...]:
        group, (x, *saved) = ctx.group, ctx.saved_tensors
        gradients = [gradient.contiguous() for gradient in arriving]
        grad_low_rank = group.low_rank_grad(saved, gradients)
        grad_x = group.input_grad(saved, gradients, grad_low_rank) if ctx.needs_input_grad[1] else None
        return None, grad_x, *group.factor_grads(x, saved, gradients, grad_low_rank)


def fused_lora_forward(layer: Any) -> Callable[[torch.Tensor], torch.Tensor] | None:
    """None unless it is an adapted layer that can be fused."""
    return partial(_fused_forward, layer, Projections(layer)) if _is_lora(layer) and fusable(layer) else None


def _fused_forward(layer: Any, projection: Projections, x: torch.Tensor) -> torch.Tensor:
    return projection(x)[0] if projection.active else type(layer).forward(layer, x)
