"""Compares packed attention's output and gradients on the device with transformers' plain attention on a CPU.

Packing changes no other backward pass than attention's. When that is checked alone, the residual stream
hides none of its faults, and a token that rounding sends to another expert raises no alarm.
"""

from collections.abc import Iterable
from types import SimpleNamespace

import numpy as np
import torch
from transformers import AttentionInterface
from transformers.models.gemma2.modeling_gemma2 import eager_attention_forward  # It can cap its scores.

from lm_assets.data.dataset.index import Segment
from lm_assets.models.batching.batches import MicroBatch, lay_out
from lm_assets.models.kernels.attention import NAME, Form
from lm_assets.models.probing import agree, noise, unless_unsupported, with_gradients

# Each sequence's count of shared tokens, and its length. The longest cross a GPU kernel's block of 128.
_PACKED = [[(0, 150), (0, 7)]]
# A narrow tree keeps its copies of keys, and a wide one makes them again for the backward pass.
_TREES = [[(5, 150), (5, 12)], [(130, 132)] * 15]
# A real window is too wide to matter at these lengths.
_WIDEST_WINDOW = 40
_TOLERANCE_IN_FP32, _TOLERANCE_IN_16_BITS = 1e-3, 0.05


def attention_agrees(forms: Iterable[Form], device: torch.device, tree: bool) -> bool:
    """Whether each of a model's forms of attention passes, on packed sequences or on prefix trees."""
    layouts = [
        [_sequence(at, *shape) for at, shape in enumerate(one)] for one in (_TREES if tree else _PACKED)
    ]

    def agrees(form: Form, segments: list[Segment]) -> bool | None:
        return unless_unsupported(lambda: _agrees(form, segments, lay_out(segments, True, device, tree)))

    return all(agrees(form, segments) for form in forms for segments in layouts)


def _sequence(number: int, shared: int, length: int) -> Segment:
    return Segment(np.where(np.arange(length) < shared, 0, number + 1), np.ones(length, bool))


@torch.enable_grad()
def _agrees(form: Form, segments: list[Segment], batch: MicroBatch) -> bool:
    scale, window, softcap, _ = form.options
    window, tokens = window and min(window, _WIDEST_WINDOW), batch.computed_tokens
    sizes = (form.heads, form.width), (form.key_heads, form.width), (form.key_heads, form.value_width)
    length = batch.inputs["input_ids"].numel()
    drawn = [
        noise((1, length, heads, width), seed).transpose(1, 2) for seed, (heads, width) in enumerate(sizes)
    ]
    drawn[0] /= scale * form.width**0.5  # Scores then spread by about 1, where rounding does little harm.
    ours = [part.to(batch.real.device, form.dtype).requires_grad_() for part in drawn]
    exact = [part.to(form.dtype).float().requires_grad_() for part in drawn]

    shared = {"scaling": scale, "softcap": softcap}
    mixed, _ = AttentionInterface()[NAME](
        None, *ours, None, boundaries=batch.inputs["boundaries"], sliding_window=window, **shared
    )
    module = SimpleNamespace(num_key_value_groups=form.heads // form.key_heads, training=False)
    mask = _mask(batch.real.cpu().split([len(segment.ids) for segment in segments]), tokens, window)
    expected, _ = eager_attention_forward(module, *(part[:, :, :tokens] for part in exact), mask, **shared)
    found = [part.cpu() for part in with_gradients(mixed[:, :tokens], ours)]
    tolerance = _TOLERANCE_IN_FP32 if form.dtype == torch.float32 else _TOLERANCE_IN_16_BITS
    return agree(found, with_gradients(expected, exact), tolerance)


def _mask(paths: Iterable[torch.Tensor], tokens: int, window: int | None) -> torch.Tensor:
    """Lets a token see those before it in its sequence. Each path has the positions of one sequence."""
    mask = torch.full((tokens, tokens), -torch.inf)
    for path in paths:
        seen = torch.ones(len(path), len(path), dtype=torch.bool).tril().triu(1 - (window or len(path)))
        mask[path[:, None], path] = torch.where(seen, 0, -torch.inf)
    return mask
