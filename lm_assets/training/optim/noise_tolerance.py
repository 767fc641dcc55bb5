"""How much random noise in its adapter breaks a model's predictions. It takes a few forward passes."""

import math
from dataclasses import replace

import torch

from lm_assets.data.dataset.index import Segment
from lm_assets.models.batching.batches import lay_out
from lm_assets.models.network import Network
from lm_assets.training.optim.adapter_steps import AdapterSteps
from lm_assets.training.optim.auto_rate import PROBE_BISECTIONS, PROBE_TOKENS

_SCORED, _AFTER_IMAGE = 192, 64
_LEAST, _MOST = 1e-3, 1.0
# A model is broken at this KL divergence from its own predictions. One whose predictions are too flat to
# move so far is broken at this share of the way that the most noise moves them.
_BROKEN, _SHARE = 2.0, 1 / 3
_OVERFLOWED = 1e3


@torch.no_grad()
def noise_tolerance(network: Network, steps: AdapterSteps, segments: list[Segment]) -> float:
    """The noise's standard deviation. It is shaped as the adapter's updates are, and then taken out again.

    Every process runs the same tokens.
    """
    batch = lay_out(_leading(segments), network.packed, network.device)
    scored = batch.predicting[:: math.ceil(len(batch.predicting) / _SCORED) or 1]
    generator, starts, noises = torch.Generator().manual_seed(0), {}, {}
    for factor, rate_factor in steps.rate_factors.items():
        noise = rate_factor * torch.randn(factor.shape, generator=generator).to(factor)
        shaped = steps.preconditioners.get(factor)
        starts[factor], noises[factor] = factor.clone(), shaped(noise) if shaped else noise

    def predictions() -> torch.Tensor:
        hidden, head = network.decode(batch)
        return head(hidden[scored]).float().log_softmax(1)

    def divergence(size: float) -> float:
        for factor, start in starts.items():
            factor.copy_(start + size * noises[factor])
        terms = (clean.exp() * (clean - predictions())).where(clean.isfinite(), 0)
        return float((terms.sum() / len(terms)).nan_to_num(_OVERFLOWED).clamp(1e-12, _OVERFLOWED))

    network.model.eval()
    clean = predictions()
    low, high, at_low, at_high = _LEAST, _MOST, 0.0, divergence(_MOST)
    size, furthest = high, at_high
    while furthest == _OVERFLOWED and size > low:  # An overflow in fp16 does not say how far they can move.
        furthest = divergence(size := size / 2)
    broken = min(_BROKEN, _SHARE * furthest)
    for _ in range(PROBE_BISECTIONS):
        middle = math.sqrt(low * high)
        if (at_middle := divergence(middle)) < broken:
            low, at_low = middle, at_middle
        else:
            high, at_high = middle, at_middle
    for factor, start in starts.items():
        factor.copy_(start)
    return low * (high / low) ** (math.log(broken / at_low) / math.log(at_high / at_low)) if at_low else low


def _leading(segments: list[Segment]) -> list[Segment]:
    """The first few tokens of a step, each of them a target unless it is an image's. No image is cut."""
    chosen, left = [], PROBE_TOKENS
    for segment in segments:
        if left > 1:
            ends = [image.end + _AFTER_IMAGE for image in segment.media if image.start < left]
            part = segment.cut(0, max([left, *ends]))
            chosen.append(replace(part, mask=part.is_text))
            left -= len(part.ids)
    return chosen
