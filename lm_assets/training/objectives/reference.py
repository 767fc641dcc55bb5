"""The log-probabilities of sequences, and the starting model's as they are stored."""

import hashlib
from functools import partial
from pathlib import Path

import numpy as np
import torch

from lm_assets.data.dataset.index import Segment
from lm_assets.models.losses.cross_entropy import chunked_loss
from lm_assets.models.network import Network

KEYS, SCORES = "keys.npy", "scores.npy"


@torch.no_grad()
def log_probabilities(network: Network, segments: list[Segment], streams: bool = True) -> list[float]:
    """The sum over each segment's targets. Each process takes a share, and gets them all."""
    network.model.eval()
    sums = network.accumulator(len(segments))
    batches = network.micro_batches(segments, streams=streams)
    scored = network.streams.run(partial(chunked_loss, network), batches)
    for batch, losses in zip(batches, scored, strict=True):
        parts = losses.each.to(sums.dtype).split(batch.target_counts)
        for row, part in zip(batch.rows, parts, strict=False):
            sums[row] = -part.sum()
    network.group.all_reduce([sums])
    return sums.tolist()


def content_key(segment: Segment) -> str:
    tokens = segment.ids.astype("<u4").tobytes() + segment.mask.tobytes()
    tokens += segment.keyed_ids.astype("<i8").tobytes() if segment.media else b""
    return hashlib.sha256(tokens).hexdigest()[:32]


class ReferenceScores:
    """The starting model's log-probability of each sequence, looked up by a hash of its content."""

    def __init__(self, folder: Path) -> None:
        self._keys, self._scores = (np.load(folder / name, mmap_mode="r") for name in (KEYS, SCORES))

    def __getitem__(self, segment: Segment) -> float:
        key = content_key(segment).encode()
        at = int(self._keys.searchsorted(key))
        if at == len(self._keys) or self._keys[at] != key:
            raise KeyError(key)
        return float(self._scores[at])

    def total(self, segments: list[Segment]) -> float:
        return sum(self[segment] for segment in segments)

    @staticmethod
    def write(folder: Path, scores: dict[str, float]) -> None:
        keys = sorted(scores)
        np.save(folder / KEYS, np.array(keys, "S32"))
        np.save(folder / SCORES, np.array([scores[key] for key in keys], np.float64))
