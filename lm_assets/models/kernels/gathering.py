"""Picks rows of a tensor, some of them many times."""

from typing import Any

import torch


def gather(rows: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    """`rows[indices]`, whose gradient is added up in fp32, and in the same order in every run."""
    return _Gather.apply(rows, indices)


def add_rows(total: torch.Tensor, indices: torch.Tensor, rows: torch.Tensor) -> None:
    """Adds each row to the row of `total` that its index names, in the same order in every run."""
    # On the other kind of device, each of these adds in any order.
    if total.is_cpu:
        total.index_add_(0, indices, rows.to(total.dtype))
    else:
        total.index_put_((indices,), rows.to(total.dtype), accumulate=True)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
        ctx.indices, ctx.shape = indices, rows.shape
        return rows.index_select(0, indices)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:  # type: ignore[override]
        total = gradient.new_zeros(ctx.shape, dtype=torch.promote_types(gradient.dtype, torch.float32))
        add_rows(total, ctx.indices, gradient)
        return total.to(gradient.dtype), None
