"""Writes a split's example table, on a machine that has the shards."""

import tempfile
import zlib
from array import array
from collections.abc import Iterator
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lm_assets.data.dataset.example_table import (
    POINTER,
    TOKEN,
    WORD,
    Entry,
    Layout,
    Span,
    slot_bytes,
    table_file,
    with_checksum,
)
from lm_assets.data.dataset.index import Examples
from lm_assets.data.parallel import ordered_map
from lm_assets.data.tokenizing.shards import Shard
from lm_assets.progress import Log, Progress

_SHARD_BYTES = 1 << 44
"""A token's position is its shard's number times this, plus its first byte in that shard's file."""
_TOKENS_AT_ONCE = 1 << 22
_SLACK = 1.25
"""A slot's capacity, as a multiple of the mean entry's size. More would save requests, and cost bytes."""


class _PositionShard(Shard):
    def __init__(self, folder: Path, number: int) -> None:
        super().__init__(folder)
        self.origin = number * _SHARD_BYTES - self.file.address

    def _ids(self, stored: pa.Array) -> NDArray[np.int64]:
        steps = stored.offset + np.arange(len(stored), dtype=np.int64)
        return self.origin + stored.buffers()[1].address + steps * TOKEN.itemsize


class _Positions(Examples):
    """Gives each token's position in place of its id, so that documents are cut just as in training."""

    def _open(self, member: int) -> Shard:
        return _PositionShard(self.shards[member], member)

    def entry(self, index: int) -> Entry:
        segments = self[index]
        positions = np.concatenate([segment.ids for segment in segments])
        runs = np.split(positions, np.flatnonzero(np.diff(positions) != TOKEN.itemsize) + 1)
        spans = [Span(*divmod(int(run[0]), _SHARD_BYTES), len(run) * TOKEN.itemsize) for run in runs]
        checksum = 0
        for span in spans:
            checksum = zlib.crc32(self._shard(span.shard).file.slice(span.start, span.size), checksum)
        masks = [(int(segment.side), _runs(segment.mask)) for segment in segments]
        if index < len(self.pieces):
            member, at = self._place(int(self.pieces[index, 0]))
            if context := (shard := self._shard(member)).context(at):
                return Entry(checksum, spans, masks, shard.row(at), context.encode())
        return Entry(checksum, spans, masks)


def write_table(
    index: Path,
    shards: list[Path],
    split: str,
    max_length: int,
    attention: str,
    folder: Path,
    log: Log,
) -> Layout:
    opened = partial(_Positions, index, shards, split, max_length, attention)
    count, size = len(opened()), max(_TOKENS_AT_ONCE // max_length, 1)
    parts = [range(start, min(start + size, count)) for start in range(0, count, size)]
    progress, lengths = Progress(log, f"Locating the examples of the {split} split", count), array("I")
    with tempfile.TemporaryFile(dir=folder) as scratch, (folder / table_file(split)).open("wb") as table:
        for entry in chain.from_iterable(ordered_map(partial(_encoded, opened), parts, len(parts) > 1)):
            lengths.append(scratch.write(entry))
            progress.update(len(lengths))

        def entries() -> Iterator[tuple[int, bytes]]:
            scratch.seek(0)
            return enumerate(map(scratch.read, lengths))

        capacity = max(min(max(lengths, default=0), int(_SLACK * sum(lengths) / (count or 1))), POINTER.size)
        end = count * slot_bytes(capacity)
        for number, entry in entries():
            content = entry if len(entry) <= capacity else POINTER.pack(end)
            end += 0 if content is entry else WORD.size + len(entry)
            table.write(with_checksum(WORD.pack(len(entry)) + content.ljust(capacity, b"\0"), number))
        table.writelines(with_checksum(entry, number) for number, entry in entries() if len(entry) > capacity)
    return {"examples": count, "room": capacity}


def _encoded(opened: partial[_Positions], part: range) -> list[bytes]:
    positions = opened()
    return [positions.entry(index).encode() for index in part]


def _runs(mask: NDArray[np.bool_]) -> list[int]:
    changes = np.flatnonzero(np.diff(mask, prepend=False))
    return np.diff(changes, prepend=0, append=len(mask)).tolist()
