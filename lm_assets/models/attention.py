"""Attention over examples that lie end to end, in which none sees another."""

from dataclasses import dataclass, field
from functools import cache, cached_property
from importlib.util import find_spec
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch.nn.functional import dropout as apply_dropout
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

NAME = "lm_assets_packed"


@dataclass
class Boundaries:
    lengths: list[int]
    device: torch.device
    windows_seen: set[int | None] = field(default_factory=set)

    @cached_property
    def edges(self) -> torch.Tensor:
        return torch.tensor([0, *accumulate(self.lengths)], dtype=torch.int32, device=self.device)


class Options(NamedTuple):
    scale: float
    window: int | None
    softcap: float | None
    dropout: float


def packed_attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *,
    boundaries: Boundaries,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    """Takes (1, heads, tokens, width) and gives (1, tokens, heads, width), as transformers expects."""
    extras = [name for name, item in others.items() if torch.is_tensor(item) and item.is_floating_point()]
    if attention_mask is not None or extras:
        raise NotImplementedError(f"attention with {extras or 'a mask of its own'}")
    boundaries.windows_seen.add(sliding_window)
    options = Options(scaling or query.shape[-1] ** -0.5, sliding_window, softcap, dropout)
    dtype = value.dtype
    kernel_fits = value.shape[-1] == query.shape[-1] and query.shape[-1] % 8 == 0 and query.shape[-1] <= 256
    if (
        query.is_cuda
        and dtype == torch.bfloat16
        and kernel_fits
        and (_has_flash() or not (softcap or dropout))
    ):
        flat = [part[0].transpose(0, 1).to(dtype) for part in (query, key, value)]
        return _variable_length(flat, boundaries, options)[None], None

    # The CPU's bf16 backward pass is slower than converting to fp32.
    working = dtype if query.is_cuda else torch.float32
    parts = [part.transpose(1, 2).to(working).split(boundaries.lengths, 1) for part in (query, key, value)]
    with torch.autocast(query.device.type, enabled=False):
        outputs = [
            _one_example([part.transpose(1, 2) for part in example], options)
            for example in zip(*parts, strict=True)
        ]
    return torch.cat([output.transpose(1, 2) for output in outputs], 1).to(dtype), None


def _one_example(parts: list[torch.Tensor], options: Options) -> torch.Tensor:
    (query, key, value), (scale, window, softcap, dropout) = parts, options
    length, mask = query.shape[2], None
    if softcap or (window and window < length):
        mask = (
            torch.ones(length, length, dtype=torch.bool, device=query.device)
            .tril()
            .triu(1 - (window or length))
        )
    if not softcap:
        return scaled_dot_product_attention(
            query, key, value, mask, dropout, is_causal=mask is None, scale=scale, enable_gqa=True
        )
    key, value = (part.repeat_interleave(query.shape[1] // key.shape[1], 1) for part in (key, value))
    scores = torch.tanh(query @ key.transpose(2, 3) * (scale / softcap)) * softcap
    weights = scores.where(mask, -torch.inf).softmax(-1, dtype=torch.float32)  # type: ignore[arg-type]
    return apply_dropout(weights, dropout).to(value.dtype) @ value


def _variable_length(parts: list[torch.Tensor], boundaries: Boundaries, options: Options) -> torch.Tensor:
    (query, key, value), (scale, window, softcap, dropout) = parts, options
    edges, longest = boundaries.edges, max(boundaries.lengths)
    shared = (query, key, value, edges, edges, longest, longest)
    reach = (window - 1 if window else -1, 0)
    if _has_flash():
        from flash_attn import flash_attn_varlen_func

        return flash_attn_varlen_func(
            *shared, dropout, scale, True, window_size=reach, softcap=softcap or 0.0
        )
    from torch.nn.attention.varlen import varlen_attn

    return varlen_attn(*shared, scale=scale, window_size=reach, enable_gqa=True)  # type: ignore[return-value]


@cache
def _has_flash() -> bool:
    return find_spec("flash_attn") is not None


AttentionInterface.register(NAME, packed_attention)
