"""Lays examples out as micro-batches: end to end, as prefix trees, or padded for models that need that."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from lm_assets.data.dataset.index import Segment
from lm_assets.models.batching.prefix_trees import branches
from lm_assets.models.batching.uploading import upload
from lm_assets.models.kernels.attention import SHAPE_STEP, Boundaries, Paths
from lm_assets.models.kernels.gathering import gather

Row = Segment | Sequence[Segment]
"""Sequences that must be in one micro-batch."""


@dataclass(frozen=True)
class MicroBatch:
    """Positions count through the flattened input. A shared one is listed for each sequence that has it."""

    inputs: dict[str, Any]
    real: torch.Tensor
    """The positions that hold a token."""
    predicting: torch.Tensor
    """The positions whose next token is a target, sequence after sequence."""
    labels: torch.Tensor
    sequences: list[tuple[int, int]]
    """Each sequence's row, and its place in that row."""
    target_counts: list[int]
    """How many targets each sequence has."""
    computed_tokens: int
    with_media: Sequence[tuple[Segment, np.ndarray]] = ()
    """The sequences that have images, each with its tokens' positions."""

    @property
    def rows(self) -> list[int]:
        return [row for row, place in self.sequences if not place]

    @property
    def examples(self) -> int:
        return len(self.rows)

    def at_targets(self, hidden: torch.Tensor) -> torch.Tensor:
        return gather(hidden, self.predicting)


class MicroBatches(list[MicroBatch]):
    """One process's share of some rows."""

    computed_tokens = 0
    """The tokens that run through the model, over all the processes."""
    second_stream = 0
    """Where the micro-batches begin that run beside those before them, or 0 where all run in turn."""


def lay_out(segments: list[Segment], packed: bool, device: torch.device, tree: bool = False) -> MicroBatch:
    return lay_out_rows({index: [segment] for index, segment in enumerate(segments)}, packed, device, tree)


def lay_out_rows(
    rows: Mapping[int, Sequence[Segment]], packed: bool, device: torch.device, tree: bool
) -> MicroBatch:
    segments = [segment for row in rows.values() for segment in row]
    longest = max(len(segment.ids) for segment in segments)
    order = list(branches(segments)) if tree else [(index, 0) for index in range(len(segments))]
    paths, path, end = {}, np.zeros(0, np.int64), 0
    for index, shared in order:
        branch_length = len(segments[index].ids) - shared
        path = paths[index] = np.concatenate([path[:shared], np.arange(end, end + branch_length)])
        end += branch_length if packed else longest
    filler = -end % SHAPE_STEP if packed else 0
    shape = (1, end + filler) if packed else (len(segments), longest)
    ids, positions, filled = np.zeros((3, end + filler), np.int64)
    for index, path in paths.items():
        ids[path], positions[path], filled[path] = segments[index].ids, np.arange(len(path)), 1

    def tensor(array: np.ndarray) -> torch.Tensor:
        return upload(array, device)

    def edges(lengths: list[int]) -> torch.Tensor:
        return tensor(np.cumsum([0, *lengths], dtype=np.int32))

    inputs: dict[str, Any] = {"input_ids": tensor(ids).view(shape), "use_cache": False}
    if packed:
        inputs["position_ids"] = tensor(positions).view(shape)
        pieces = [(paths[index], shared) for index, shared in order] + [(np.arange(end, end + filler), 0)]
        pieces = [(path, shared) for path, shared in pieces if len(path) > shared]
        lengths, reaches = [len(path) - shared for path, shared in pieces], [len(path) for path, _ in pieces]
        boundaries = inputs["boundaries"] = Boundaries(lengths, edges(lengths))
        if reaches != lengths:
            boundaries.paths = Paths(tensor(np.concatenate([p for p, _ in pieces])), reaches, edges(reaches))
    else:
        inputs["attention_mask"] = tensor(filled).view(shape)
    targets = [np.flatnonzero(segment.mask[1:]) for segment in segments]
    labels = [segment.ids[places + 1] for segment, places in zip(segments, targets, strict=True)]
    return MicroBatch(
        inputs,
        real=tensor(np.concatenate([paths[index] for index in range(len(segments))])),
        predicting=tensor(np.concatenate([paths[index][places] for index, places in enumerate(targets)])),
        labels=tensor(np.concatenate(labels, dtype=np.int64)),
        sequences=[(index, place) for index, row in rows.items() for place in range(len(row))],
        target_counts=[len(places) for places in targets],
        computed_tokens=int(filled.sum()),
        with_media=[(segment, paths[index]) for index, segment in enumerate(segments) if segment.media],
    )


def idle_batch(packed: bool, device: torch.device) -> MicroBatch:
    """A batch that counts for nothing. It keeps a process in step with those that have more work."""
    batch = lay_out([Segment(np.zeros(2, np.int64), np.zeros(2, bool))], packed, device)
    return replace(batch, real=batch.real[:0], sequences=[], target_counts=[], computed_tokens=0)


def count_targets(segments: list[Segment]) -> int:
    return sum(int(segment.mask[1:].sum()) for segment in segments)
