"""Runs attention a span at a time, and again for the backward pass, so that no span's copies are kept."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from lm_assets.models.kernels.attention_spans import Span
from lm_assets.models.kernels.gathering import add_rows

Kernel = Callable[[list[torch.Tensor], Span], torch.Tensor]
"""Attention from a span's queries, keys and values. They and the result are (tokens, heads, width)."""


def recomputed_attention(
    parts: list[torch.Tensor],
    spans: list[Span],
    positions: torch.Tensor | None,
    kernel: Kernel,
    dropout: bool,
) -> torch.Tensor:
    """In a prefix tree, `positions` gives the token of each of the spans' keys."""
    return _Recomputed.apply(*parts, spans, positions, kernel, dropout)


def _inputs(parts: list[torch.Tensor], span: Span, positions: torch.Tensor | None) -> list[torch.Tensor]:
    query, *shared = parts
    if positions is None:
        return [query[span.queries], *(part[span.keys] for part in shared)]
    return [query[span.queries], *(part.index_select(0, positions[span.keys]) for part in shared)]


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Any, key: Any, value: Any, *plan: Any) -> torch.Tensor:
        spans, positions, kernel, dropout = ctx.plan = plan
        ctx.save_for_backward(query, key, value)
        ctx.random_state = _generator(query).get_rng_state() if dropout else None
        mixed = value.new_empty(*query.shape[:2], value.shape[2])
        for span in spans:
            mixed[span.queries] = kernel(_inputs([query, key, value], span, positions), span)
        return mixed

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:  # type: ignore[override]
        spans, positions, kernel, dropout = ctx.plan
        query, key, value = parts = [part.detach() for part in ctx.saved_tensors]
        grad_query, exact = query.new_empty(query.shape), torch.promote_types(key.dtype, torch.float32)
        totals = [part.new_zeros(part.shape, dtype=exact) for part in (key, value)]

        def add_gradients(span: Span) -> None:
            inputs = [part.requires_grad_() for part in _inputs(parts, span, positions)]
            with torch.enable_grad():
                mixed = kernel(inputs, span)
            grad_query[span.queries], *shared = torch.autograd.grad(mixed, inputs, gradient[span.queries])
            for total, part in zip(totals, shared, strict=True):
                if positions is None:
                    total[span.keys].add_(part)
                else:
                    add_rows(total, positions[span.keys], part)

        with _replaying(_generator(query), ctx.random_state) if dropout else nullcontext():
            for span in spans:
                add_gradients(span)
        return grad_query, *(total.to(key.dtype) for total in totals), *(None for _ in ctx.plan)


def _generator(tensor: torch.Tensor) -> Any:
    return torch if tensor.is_cpu else torch.get_device_module(tensor.device)


@contextmanager
def _replaying(generator: Any, state: torch.Tensor) -> Iterator[None]:
    now = generator.get_rng_state()
    generator.set_rng_state(state)
    try:
        yield
    finally:
        generator.set_rng_state(now)
