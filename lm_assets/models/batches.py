"""Lays examples out as micro-batches: end to end, or padded for models that need that."""

from dataclasses import dataclass, replace
from heapq import heapreplace
from typing import Any

import numpy as np
import torch

from lm_assets.data.dataset.index import Segment
from lm_assets.models.kernels.attention import SHAPE_STEP, Boundaries


@dataclass(frozen=True)
class MicroBatch:
    """Positions count through the flattened input."""

    inputs: dict[str, Any]
    real: torch.Tensor
    """The positions that hold a token."""
    predicting: torch.Tensor
    """The positions whose next token is a target."""
    labels: torch.Tensor
    examples: int


def micro_batch_groups(segments: list[Segment], budget: int, packed: bool) -> list[list[Segment]]:
    """First fit, longest first, then evened out if that fits too. A segment over the budget goes alone."""
    ordered = sorted(segments, key=lambda segment: -len(segment.ids))
    groups: list[list[Segment]] = []
    used: list[int] = []
    for segment in ordered:
        for index, members in enumerate(groups):
            cost = len(segment.ids if packed else members[0].ids)
            if used[index] + cost <= budget:
                members.append(segment)
                used[index] += cost
                break
        else:
            groups.append([segment])
            used.append(len(segment.ids))
    return (packed and _evenly(ordered, len(groups), budget)) or groups


def _evenly(ordered: list[Segment], count: int, budget: int) -> list[list[Segment]] | None:
    """Groups of like size lower the peak of memory, and need fewer kernels on a CPU."""
    groups: list[list[Segment]] = [[] for _ in range(count)]
    used = [(0, index) for index in range(count)]
    for segment in ordered:
        tokens, index = used[0]
        if tokens and tokens + len(segment.ids) > budget:
            return None
        groups[index].append(segment)
        heapreplace(used, (tokens + len(segment.ids), index))
    return groups


def lay_out(segments: list[Segment], packed: bool, device: torch.device) -> MicroBatch:
    lengths = [len(segment.ids) for segment in segments]
    if packed:
        filler = -sum(lengths) % SHAPE_STEP
        shape, starts = (1, sum(lengths) + filler), np.cumsum([0, *lengths[:-1]])
    else:
        shape, starts = (len(lengths), max(lengths)), np.arange(len(lengths)) * max(lengths)
    ids, positions, filled, predicts = np.zeros((4, shape[0] * shape[1]), np.int64)
    for start, length, segment in zip(starts, lengths, segments, strict=True):
        ids[start : start + length], positions[start : start + length] = segment.ids, np.arange(length)
        filled[start : start + length], predicts[start : start + length - 1] = 1, segment.mask[1:]

    def tensor(array: np.ndarray) -> torch.Tensor:
        # From pinned memory, the copy runs behind the host's back.
        host = torch.from_numpy(array)
        return host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else host.to(device)

    inputs: dict[str, Any] = {"input_ids": tensor(ids).view(shape), "use_cache": False}
    if packed:
        inputs["position_ids"] = tensor(positions).view(shape)
        pieces = [*lengths, filler] if filler else lengths
        inputs["boundaries"] = Boundaries(pieces, tensor(np.cumsum([0, *pieces], dtype=np.int32)))
    else:
        inputs["attention_mask"] = tensor(filled).view(shape)
    predicting = np.flatnonzero(predicts)
    real, labels = tensor(np.flatnonzero(filled)), tensor(ids[predicting + 1])
    return MicroBatch(inputs, real, tensor(predicting), labels, len(segments))


def idle_batch(packed: bool, device: torch.device) -> MicroBatch:
    """It counts for nothing, and keeps a process in step with those that have more work."""
    batch = lay_out([Segment(np.zeros(2, np.int64), np.zeros(2, bool))], packed, device)
    return replace(batch, real=batch.real[:0])


def count_targets(segments: list[Segment]) -> int:
    return sum(int(segment.mask[1:].sum()) for segment in segments)
