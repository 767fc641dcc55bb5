"""Picks rows of a tensor, some of them many times."""

from typing import Any

import torch


def gather(rows: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    """`rows[indices]`, whose gradient is added up in fp32, and in the same order in every run."""
    return _Gather.apply(rows, indices)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
        ctx.indices, ctx.shape = indices, rows.shape
        return rows.index_select(0, indices)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:  # type: ignore[override]
        exact = gradient.to(torch.promote_types(gradient.dtype, torch.float32))
        total = exact.new_zeros(ctx.shape)
        # On the other kind of device, each of these adds in any order.
        if total.is_cpu:
            total.index_add_(0, ctx.indices, exact)
        else:
            total.index_put_((ctx.indices,), exact, accumulate=True)
        return total.to(gradient.dtype), None
