"""Attention over examples that lie end to end, in which none sees another.

In a prefix tree, a piece holds only the end of its sequence. Its keys are those of the entire sequence.

So a tree needs no other kernel: a branch is a sequence with more keys than queries. Keys are copied for a few
branches at a time, and again for the backward pass. Where a kernel needs a mask or all the scores, as for a
sliding window on a T4 or Gemma 2's soft-capping without flash-attn, a row of over 2,048 tokens goes in tiles.
Either way, memory grows linearly with the length. For 64 rows on a prefix of 8,000 tokens, the attention of
an 8B peaks at a simulated 1.4 GB.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from importlib.util import find_spec
from inspect import signature
from typing import Any, NamedTuple

import torch
from torch.nn.functional import dropout as apply_dropout
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface

from lm_assets.errors import first_line
from lm_assets.models import fallbacks
from lm_assets.models.kernels.attention_spans import Span, plan_spans
from lm_assets.models.kernels.gathering import gather
from lm_assets.models.kernels.recomputed_attention import recomputed_attention
from lm_assets.models.kernels.tiled_attention import Tile, plan_tiles, tiled_attention

NAME = "lm_assets_packed"
# The CPU's matrix library builds and keeps a kernel for each new shape, so lengths are rounded up to this.
SHAPE_STEP = 32
# At these lengths, plain bf16 matrix products beat the CPU's fused kernel, and their scores are still small.
_FASTER_EAGER = range(65, 513)
# A tree's copies of keys and values are kept for the backward pass up to this many times the size of its
# queries. A GPU's micro-batch is sized to fill its memory, and there attention is quick to repeat.
_KEPT_ON_CPU, _KEPT_ON_GPU = 8, 1


class Paths(NamedTuple):
    """What each piece attends to: its ancestors, then itself."""

    positions: torch.Tensor
    lengths: list[int]
    edges: torch.Tensor


class Options(NamedTuple):
    scale: float
    window: int | None
    softcap: float | None
    dropout: float


class Form(NamedTuple):
    """What decides which kernel a layer's attention takes, besides the lengths."""

    heads: int
    key_heads: int
    width: int
    value_width: int
    dtype: torch.dtype
    options: Options


class ImageBlocks(NamedTuple):
    """The images of a model in which an image's tokens attend to its later tokens too."""

    paths: list[torch.Tensor]
    """Each image's sequence, up to the image's end."""
    lengths: list[int]
    only_sliding: bool
    """Whether the layers without a window stay causal."""


@dataclass
class Boundaries:
    lengths: list[int]
    edges: torch.Tensor
    paths: Paths | None = None
    """None where no piece has ancestors."""
    images: ImageBlocks | None = None
    spans: dict[Form, list[Span]] = field(default_factory=dict)
    """The plan for each form of attention that has run on the batch."""
    _tiles: dict[int | None, list[Tile]] = field(default_factory=dict)

    def tiles(self, window: int | None) -> list[Tile]:
        """The tiles of `tiled_attention`. They are planned once, for all the layers with this window."""
        if window not in self._tiles:
            positions = self.paths.positions if self.paths else torch.arange(sum(self.lengths))
            paths = positions.split((self.paths or self).lengths)
            self._tiles[window] = plan_tiles(paths, self.lengths, window)
        return self._tiles[window]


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
        raise NotImplementedError(f"attention with {extras or 'a custom mask'}")
    options = Options(scaling or query.shape[-1] ** -0.5, sliding_window, softcap, dropout)
    form = Form(query.shape[1], key.shape[1], query.shape[3], value.shape[3], value.dtype, options)
    parts = _by_token(query, key, value)
    mixed = _causal(list(parts), form, boundaries, _copies_much(query, key, boundaries))
    if (images := boundaries.images) and (sliding_window or not images.only_sliding):
        mixed = _with_whole_images(mixed, parts, images, options)
    return mixed[None], None


def _causal(parts: list[torch.Tensor], form: Form, boundaries: Boundaries, copies_much: bool) -> torch.Tensor:
    (query, _, value), options = parts, form.options
    _, sliding_window, softcap, dropout = options
    paths, reaches = boundaries.paths, (boundaries.paths or boundaries).lengths
    flash = _suits_flash(form, query.device)
    if form not in boundaries.spans:
        is_quadratic = None if flash else partial(_is_quadratic, form, query.device)
        boundaries.spans[form] = plan_spans(boundaries.lengths, reaches, sliding_window, is_quadratic)
    spans = boundaries.spans[form]

    long = max(reaches) >= _FASTER_EAGER.stop
    if long and value.is_cpu and value.dtype == torch.bfloat16 and not (softcap or dropout):
        return tiled_attention(parts, boundaries.tiles(sliding_window), options.scale)
    kernel = partial(_variable_length, boundaries, options) if flash else partial(_piece_by_piece, options)
    if any(span.is_tile for span in spans) or copies_much:
        positions = paths.positions if paths else None
        return recomputed_attention(parts, spans, positions, kernel, bool(dropout))
    if paths:
        parts[1:] = [gather(part, paths.positions) for part in parts[1:]]
    if len(spans) == 1:
        return kernel(parts, spans[0])
    queries = parts[0].split([sum(span.lengths) for span in spans])
    keys, values = (part.split([sum(span.reaches) for span in spans]) for part in parts[1:])
    mixed = [kernel(inputs, span) for *inputs, span in zip(queries, keys, values, spans, strict=True)]
    return torch.cat(mixed)


def _with_whole_images(
    mixed: torch.Tensor, parts: list[torch.Tensor], images: ImageBlocks, options: Options
) -> torch.Tensor:
    """Replaces the causal output at each image's tokens by one in which they see all of that image."""
    if options.softcap:
        raise NotImplementedError("capped attention over images")
    places, outputs = [], []
    for path, length in zip(images.paths, images.lengths, strict=True):
        seen = path[-(length + options.window - 1) :] if options.window else path
        block = [
            gather(part, rows).transpose(0, 1)[None]
            for part, rows in zip(parts, (path[-length:], seen, seen), strict=True)
        ]
        query, key, value = [part.float() for part in block] if mixed.is_cpu else _for_efficient_kernel(block)
        bias = None
        if options.window and options.window < len(seen):
            bias = query.new_full((length, len(seen)), -torch.inf).tril(len(seen) - length - options.window)
        keywords: dict[str, Any] = {"scale": options.scale, "enable_gqa": key.shape[1] != query.shape[1]}
        with torch.autocast(mixed.device.type, enabled=False):
            output = scaled_dot_product_attention(query, key, value, bias, options.dropout, **keywords)
        outputs.append((_repeatable(output) if output.is_cuda else output)[0].transpose(0, 1))
        places.append(path[-length:])
    return mixed.index_copy(0, torch.cat(places), torch.cat(outputs).to(mixed.dtype))


def _by_token(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> list[torch.Tensor]:
    # The gradient of `squeeze` is a view, where that of an index is a copy.
    return [part.squeeze(0).transpose(0, 1).to(value.dtype) for part in (query, key, value)]


def _copies_much(query: torch.Tensor, key: torch.Tensor, boundaries: Boundaries) -> bool:
    if not (paths := boundaries.paths):
        return False
    copied = 2 * len(paths.positions) * key.shape[1] * key.shape[3]
    masks = sum(
        length * path
        for length, path in zip(boundaries.lengths, paths.lengths, strict=True)
        if path > 2 * length
    )
    return copied + masks > (_KEPT_ON_CPU if query.is_cpu else _KEPT_ON_GPU) * query.numel()


def _suits_flash(form: Form, device: torch.device) -> bool:
    fits = form.value_width == form.width <= 256 and form.width % 8 == 0 and form.dtype != torch.float32
    return (
        fits and _runs_flash(device) and (_has_flash() or not (form.options.softcap or form.options.dropout))
    )


def _is_quadratic(form: Form, device: torch.device, length: int, reach: int) -> bool:
    """Whether `_one_piece` would hold a mask, or a score, for each pair of a query and a key."""
    _, window, softcap, dropout = form.options
    if softcap or reach > 2 * length or (window and window < reach):
        return True
    if device.type == "cuda":
        return bool(form.width % 8 or form.value_width % 8)
    return bool(device.type != "cpu" or dropout or form.value_width != form.width)


def _piece_by_piece(options: Options, parts: list[torch.Tensor], span: Span) -> torch.Tensor:
    query, *shared = (part[None] for part in parts)
    pieces = zip(query.split(span.lengths, 1), *(part.split(span.reaches, 1) for part in shared), strict=True)
    with torch.autocast(query.device.type, enabled=False):
        outputs = [
            _one_piece([part.transpose(1, 2) for part in piece], options).transpose(1, 2).to(query.dtype)
            for piece in pieces
        ]
    return torch.cat(outputs, 1).squeeze(0)


def _one_piece(parts: list[torch.Tensor], options: Options) -> torch.Tensor:
    query, length, reach = parts[0], parts[0].shape[2], parts[1].shape[2]
    slow_kernel, ancestors = query.is_cpu and query.dtype == torch.bfloat16, reach - length
    if options.softcap or (slow_kernel and reach in _FASTER_EAGER):
        return _eager(parts, options)
    if 0 < ancestors <= length:  # The causal kernel skips half of its square, and one with a mask nothing.
        return _one_piece([pad(query, (0, 0, ancestors, 0)), *parts[1:]], options)[:, :, ancestors:]
    if slow_kernel:
        parts = [part.float() for part in parts]
    elif not query.is_cpu:
        parts = _for_efficient_kernel(parts)
    masked = ancestors or (options.window and options.window < length)
    bias = _bias(length, reach, ancestors, options.window, parts[0]) if masked else None
    query, key, value = parts
    keywords: dict[str, Any] = {"scale": options.scale, "enable_gqa": key.shape[1] != query.shape[1]}
    mixed = scaled_dot_product_attention(query, key, value, bias, options.dropout, not masked, **keywords)
    return _repeatable(mixed) if mixed.is_cuda else mixed


def _for_efficient_kernel(parts: list[torch.Tensor]) -> list[torch.Tensor]:
    """Inputs for a GPU's efficient kernel, which takes no grouped heads, nor bf16 before Ampere.

    Given either, torch would keep every score, which takes memory in the square of the length.
    """
    query, *shared = parts
    if query.dtype == torch.bfloat16 and not _runs_flash(query.device):
        query, *shared = (part.float() for part in parts)
    group = query.shape[1] // shared[0].shape[1]
    return [query, *(part[:, :, None].expand(-1, -1, group, -1, -1).flatten(1, 2) for part in shared)]


@cache
def _runs_flash(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def _repeatable(output: torch.Tensor) -> torch.Tensor:
    """Makes the backward pass of a GPU's attention deterministic. It otherwise adds in any order.

    It is on only for this step, since torch would refuse every operation that has no such mode.
    """
    endings: list[Callable[[], Any]] = []

    def begin(_: Any) -> None:
        def token() -> None:
            """After an error no hook runs, but the backward pass drops this with its other callbacks."""

        before = torch.are_deterministic_algorithms_enabled()
        endings.append(weakref.finalize(token, torch.use_deterministic_algorithms, before))
        torch.autograd.Variable._execution_engine.queue_callback(token)
        torch.use_deterministic_algorithms(True)

    if step := output.grad_fn:
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
        step.register_prehook(begin)
        step.register_hook(lambda *_: endings.pop()())
    return output


def _eager(parts: list[torch.Tensor], options: Options) -> torch.Tensor:
    _, heads, length, width = parts[0].shape
    ancestors = parts[1].shape[2] - length
    size = length + -length % SHAPE_STEP  # No token attends to the filler, which comes after it.
    reach = size + ancestors + -ancestors % SHAPE_STEP
    query, key, value = (
        pad(part.squeeze(0), (0, 0, 0, wanted - part.shape[2]))
        for part, wanted in zip(parts, (size, reach, reach), strict=True)
    )
    scores = (query * options.scale).reshape(len(key), -1, width) @ key.transpose(1, 2)
    if options.softcap:
        scores = torch.tanh(scores / options.softcap) * options.softcap
    bias = _bias(size, reach, ancestors, options.window, scores)
    weights = (scores.view(heads, size, reach) + bias).softmax(-1)
    mixed = apply_dropout(weights, options.dropout).view(len(key), -1, reach) @ value
    return mixed.view(1, heads, size, -1)[:, :, :length]


def _bias(queries: int, keys: int, ancestors: int, window: int | None, like: torch.Tensor) -> torch.Tensor:
    blocked = like.new_full((queries, keys), -torch.inf)
    if window and window < keys:
        return blocked.triu(ancestors + 1) + blocked.tril(ancestors - window)
    return blocked.triu_(ancestors + 1)


def _variable_length(
    boundaries: Boundaries, options: Options, parts: list[torch.Tensor], span: Span
) -> torch.Tensor:
    """Runs flash attention. Given more keys than queries, it aligns the queries with the last keys."""
    (query, key, value), (scale, window, softcap, dropout) = parts, options
    pieces = slice(span.first_piece, span.first_piece + len(span.lengths) + 1)
    query_edges, key_edges = boundaries.edges[pieces], (boundaries.paths or boundaries).edges[pieces]
    if span.first_piece:
        query_edges, key_edges = query_edges - span.first_query, key_edges - span.first_key
    shared = (query, key, value, query_edges, key_edges, max(span.lengths), max(span.reaches))
    reach = (window - 1 if window else -1, 0)
    if _has_flash():
        from flash_attn import flash_attn_varlen_func

        return flash_attn_varlen_func(
            *shared, dropout, scale, True, window_size=reach, softcap=softcap or 0.0, deterministic=True
        )
    from torch.nn.attention.varlen import varlen_attn

    mixed: Any = varlen_attn(*shared, scale=scale, window_size=reach, **_grouping())
    return _repeatable(mixed)


@cache
def _grouping() -> dict[str, Any]:
    """GPU images often have an older torch, whose kernel takes fewer key heads without being told."""
    from torch.nn.attention.varlen import varlen_attn

    return {"enable_gqa": True} if "enable_gqa" in signature(varlen_attn).parameters else {}


@cache
def _has_flash() -> bool:
    if not find_spec("flash_attn"):
        return False
    try:
        # Release 4 installs only `flash_attn.cute`, and a build for another torch fails here too.
        from flash_attn import flash_attn_varlen_func  # noqa: F401
    except (ImportError, OSError) as error:
        reason = f"its release 2 cannot be imported ({first_line(error)}), so PyTorch's own kernel is used"
        fallbacks.note("flash-attn", reason)
        return False
    return True


AttentionInterface.register(NAME, packed_attention)
