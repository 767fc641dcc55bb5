"""Reads a training set: an index over shards that copies no token.

A split has pieces (a conversation, or a window of a document) and a stream (documents end to end,
cut into blocks). Its examples are the pieces, then the blocks. A conversation may be several sequences,
and its piece's end then cuts each of them.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum, unique
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lm_assets.data.images.media import Media, keyed_ids, media_within
from lm_assets.data.tokenizing.shards import Shard
from lm_assets.data.tokenizing.sides import Side


@unique
class Fate(IntEnum):
    """What became of a document: its split, or why it was removed. These numbers are stored."""

    TRAIN = 0
    VALIDATION = 1
    UNUSED = 2
    TOO_SHORT = 3
    TOO_LONG = 4
    OVERLONG = 5
    NO_TARGET = 6
    OVERLAPS_EVALUATION = 7
    DUPLICATE = 8
    NEAR_DUPLICATE = 9
    NOT_SAMPLED = 10
    TIE = 11
    BEYOND_CONTEXT = 12
    ASKED_IN_EVALUATION = 13
    ASKED_IN_VALIDATION = 14
    LEAVE_OUT = 15
    SPLITS_IMAGE = 16


REMOVALS = {
    Fate.TOO_SHORT: "fewer tokens than `data.min_tokens` or `data.min_window`",
    Fate.TOO_LONG: "more tokens than `data.max_tokens`",
    Fate.OVERLONG: "longer than `data.max_length`, or else than the model's context",
    Fate.NO_TARGET: "no token to train on within `data.max_length`",
    Fate.OVERLAPS_EVALUATION: "overlaps a record in `data.exclude`",
    Fate.DUPLICATE: "repeats another record",
    Fate.NEAR_DUPLICATE: "nearly repeats another record",
    Fate.NOT_SAMPLED: "outside the share that its source's `weight` keeps",
    Fate.TIE: "its two answers do not differ within `data.max_length`",
    Fate.BEYOND_CONTEXT: "longer than the model's context",
    Fate.ASKED_IN_EVALUATION: "its prompt is in an evaluation's file",
    Fate.ASKED_IN_VALIDATION: "its prompt is in a validation file",
    Fate.SPLITS_IMAGE: "`data.max_length` would cut it within an image",
    Fate.LEAVE_OUT: "listed in `data.leave_out`",
}
LEFT_OUT = (
    "labelled as not to be learned, a preference with an empty answer or equal ratings, or a teacher's "
    "unusable answer"
)
BLOCK_LENGTH = "block_length.npy"
"""An index has this file where a conversation may be longer than a block of text."""


@dataclass(frozen=True)
class Segment:
    """Tokens that attend to each other and to nothing else."""

    ids: NDArray[np.int64]
    mask: NDArray[np.bool_]
    side: Side = Side.NONE
    media: tuple[Media, ...] = ()

    @property
    def keyed_ids(self) -> NDArray[np.int64]:
        """What identifies each token, with its image. Without images, these are the ids."""
        return keyed_ids(self.ids, self.media)

    @property
    def is_text(self) -> NDArray[np.bool_]:
        """Which tokens lie outside its images. No other may be a target."""
        return self.keyed_ids >= 0

    def cut(self, start: int, end: int) -> "Segment":
        """This range of its tokens. Where the range would end within an image, it ends before it."""
        end = next((image.start for image in self.media if image.start < end < image.end), end)
        return Segment(
            self.ids[start:end], self.mask[start:end], self.side, media_within(self.media, start, end)
        )


@dataclass(frozen=True)
class Prompt:
    """A row for the model to answer."""

    ids: list[int]
    messages: list[dict[str, Any]]
    reference: str | None
    fields: dict[str, Any]
    source: str
    row: int
    media: tuple[Media, ...] = ()

    @property
    def where(self) -> str:
        return f"{self.source}, row {self.row}"


class Examples:
    def __init__(
        self,
        folder: Path,
        shards: list[Path],
        split: str,
        max_length: int,
        attention: str,
        names: Sequence[str] = (),
    ) -> None:
        """No sequence is longer than `max_length`. `names` has the name of each shard's source file."""
        self.shards, self.max_length, self.attention, self.names = shards, max_length, attention, names
        self.block = int(np.load(stored)) if (stored := folder / BLOCK_LENGTH).exists() else max_length
        self.starts = np.load(folder / "starts.npy")
        self.pieces, self.stream, self.edges = (
            np.load(folder / f"{split}_{name}.npy", mmap_mode="r") for name in ("pieces", "stream", "edges")
        )
        self._shard = lru_cache(maxsize=2048)(self._open)

    def __len__(self) -> int:
        return len(self.pieces) - (-int(self.edges[-1]) // self.block)

    def __getitem__(self, index: int) -> list[Segment]:
        if not 0 <= index < len(self):
            raise IndexError(index)
        if index < len(self.pieces):
            return self._segments(*self.pieces[index].tolist())
        start = (index - len(self.pieces)) * self.block
        end = min(start + self.block, int(self.edges[-1]))
        segments = []
        for at in range(self.edges.searchsorted(start, "right") - 1, self.edges.searchsorted(end)):
            edge = int(self.edges[at])
            segments += self._segments(int(self.stream[at]), max(start - edge, 0), end - edge)
        if self.attention == "block":
            ids, mask = zip(*((segment.ids, segment.mask) for segment in segments), strict=True)
            return [Segment(np.concatenate(ids), np.concatenate(mask))]
        return segments

    def prompt(self, index: int) -> Prompt:
        """An example of a training set whose rows were read as prompts."""
        member, at = self._place(int(self.pieces[index, 0]))
        shard = self._shard(member)
        messages, reference, fields = json.loads(shard.context(at) or "")
        ((ids, _, _, media),) = shard.sequences_with_media(at)
        return Prompt(ids.tolist(), messages, reference, fields, self.names[member], shard.row(at), media)

    def document(self, number: int) -> list[Segment]:
        """A document's sequences, each cut to the longest that is trained on."""
        return self._segments(number, 0, self.max_length)

    def documents(self, indices: NDArray) -> NDArray:
        """The numbers of the documents that these examples hold a part of."""
        blocks = (indices[indices >= len(self.pieces)] - len(self.pieces)) * self.block
        opened = np.zeros(len(self.edges) + 1, np.int64)
        np.add.at(opened, self.edges.searchsorted(blocks, "right") - 1, 1)
        np.add.at(opened, self.edges.searchsorted(blocks + self.block), -1)
        in_blocks = self.stream[np.cumsum(opened)[: len(self.stream)] > 0]
        return np.concatenate([self.pieces[indices[indices < len(self.pieces)], 0], in_blocks])

    def _segments(self, document: int, start: int, end: int) -> list[Segment]:
        member, at = self._place(document)
        return [Segment(*sequence) for sequence in self._shard(member).sequences_with_media(at, start, end)]

    def _place(self, document: int) -> tuple[int, int]:
        """A document's shard, and its index in that shard."""
        member = int(self.starts.searchsorted(document, "right")) - 1
        return member, document - int(self.starts[member])

    def _open(self, member: int) -> Shard:
        return Shard(self.shards[member])
