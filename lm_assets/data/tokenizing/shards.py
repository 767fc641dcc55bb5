"""The shard format: one file's documents as tokens, end to end, in memory-mappable Arrow."""

import json
from itertools import pairwise
from pathlib import Path
from typing import NotRequired, TypedDict

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lm_assets.data.images.media import Media, keyed_ids, loaded_media, media_within
from lm_assets.data.tokenizing.sides import NEVER, Side
from lm_assets.importing import IMPORT_LOCK

TOKENS = "tokens.arrow"
SCHEMA = pa.schema(
    [
        ("row", pa.int64()),
        ("hash", pa.uint64()),
        ("chat", pa.bool_()),
        ("length", pa.int32()),
        ("targets", pa.int32()),
        ("token_hash", pa.uint64()),
        ("input_ids", pa.large_list(pa.uint32())),
        ("loss_mask", pa.large_list(pa.bool_())),
        ("breaks", pa.list_(pa.int32())),  # Where a conversation's sequences start, after the first.
        ("longest", pa.int32()),
        ("prompt_hash", pa.uint64()),
        ("content_hash", pa.uint64()),
        ("sides", pa.list_(pa.int8())),  # Of each sequence of a pair or a thumb.
        ("least_length", pa.int32()),  # Cut any shorter, such a row teaches nothing.
        ("is_prompt", pa.bool_()),  # It has no targets, and is there for the model to answer.
        ("context", pa.large_string()),  # A prompt's messages, reference and fields, for rewards.
        ("question_hash", pa.uint64()),
    ],
    metadata={"format_version": "3"},  # Format 1 has no `token_hash`, and 2 ends with `loss_mask`.
)


WITH_MEDIA = SCHEMA.append(pa.field("media", pa.large_string()))
"""For a file with images. The column has each sequence's `Media`, as JSON."""


class ShardMetrics(TypedDict):
    documents: int
    fast_documents: int
    tokens: int
    trained_tokens: int
    rows_rejected: int
    rows_spelling_special_tokens: int
    rows_kept_as_text: int
    """Those of them in which a spelling did not become its token."""
    rows_dropping: dict[str, int]
    """How many rows lost each kind of content, as `data.allow_dropping` allows."""
    images: NotRequired[int]
    feature_tokens: NotRequired[int]
    """The number of different images, and of their placeholders."""
    image_tokens: NotRequired[int]
    """The placeholders in all sequences."""
    largest_image: NotRequired[int]
    trained_share: NotRequired[float]
    sample: NotRequired[list[tuple[str, bool]]]


def shard_batch(
    rows: list[int],
    hashes: list[int],
    chats: list[bool],
    lengths: NDArray,
    ids: NDArray,
    mask: NDArray,
    breaks: dict[int, list[int]] | None = None,
    identities: list[tuple[int, int, int]] | None = None,
    sided: dict[int, tuple[tuple[Side, ...], int]] | None = None,
    contexts: dict[int, str] | None = None,
) -> pa.RecordBatch:
    """Builds a batch of a shard from its documents' lengths, and their ids and masks end to end.

    `breaks`, `sided` (the sides and least length) and `contexts` are keyed by a document's index.
    `identities` has each document's prompt hash, content hash and question hash.
    """
    with IMPORT_LOCK:
        from xxhash import xxh3_64_intdigest

    offsets = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
    targets = np.diff(np.concatenate([[0], np.cumsum(mask, dtype=np.int32)])[offsets]).astype(np.int32)
    lists = [pa.LargeListArray.from_arrays(offsets, values) for values in (ids, mask)]
    token_hashes, longest, breaks = _token_hashes(offsets, ids, mask), lengths.copy(), breaks or {}
    for at, starts in breaks.items():
        token_hashes[at] = xxh3_64_intdigest(np.array(starts, "<u4").data, seed=int(token_hashes[at]))
        longest[at] = np.diff([0, *starts, lengths[at]]).max()
    sides: list[tuple[Side, ...]] = [()] * len(rows)
    least = np.zeros(len(rows), np.int32)
    for at, (sides[at], least[at]) in (sided or {}).items():
        token_hashes[at] = xxh3_64_intdigest(bytes(sides[at]), seed=int(token_hashes[at]))
    context_column = [(contexts or {}).get(at) for at in range(len(rows))]
    for at, context in (contexts or {}).items():
        token_hashes[at] = xxh3_64_intdigest(context.encode(), seed=int(token_hashes[at]))
    prompts, contents, questions = zip(*identities, strict=True) if identities else (hashes,) * 3
    added = [[breaks.get(at, ()) for at in range(len(rows))], longest, prompts, contents, sides, least]
    added += [[*map(bool, context_column)], context_column, questions]
    return pa.record_batch(
        [rows, hashes, chats, lengths, targets, token_hashes, *lists, *added], schema=SCHEMA
    )


def with_media(
    batch: pa.RecordBatch, documents: list[list[tuple[NDArray, tuple[Media, ...]]]]
) -> pa.RecordBatch:
    """Adds the images of each document, which is given as its sequences' ids and media."""
    with IMPORT_LOCK:
        from xxhash import xxh3_64_intdigest

    hashes, column = batch["token_hash"].to_pylist(), list[str | None]([None] * len(batch))
    for at, sequences in enumerate(documents):
        if any(media for _, media in sequences):
            keyed = np.concatenate([keyed_ids(*sequence) for sequence in sequences], dtype="<i8")
            hashes[at] = xxh3_64_intdigest(keyed.data, seed=hashes[at])
            column[at] = json.dumps([media for _, media in sequences])
    columns = dict(zip(SCHEMA.names, batch.columns, strict=True)) | {"token_hash": hashes}
    return pa.record_batch([*columns.values(), column], schema=WITH_MEDIA)


def _token_hashes(offsets: NDArray, ids: NDArray, mask: NDArray) -> NDArray[np.uint64]:
    """Hashes each document's ids and mask. Models' fingerprints depend on this, so it must not change."""
    with IMPORT_LOCK:
        from xxhash import xxh3_64_intdigest

    marked = (ids.astype("<u4") | (mask.astype("<u4") << 31)).data
    return np.array([xxh3_64_intdigest(marked[a:b]) for a, b in pairwise(offsets.tolist())], np.uint64)


def _column(batch: pa.RecordBatch, name: str) -> NDArray:
    if name == "token_hash" and name not in batch.schema.names:
        ids, mask = (batch[key].values.to_numpy(zero_copy_only=False) for key in ("input_ids", "loss_mask"))
        return _token_hashes(batch["input_ids"].offsets.to_numpy(), ids, mask)
    if name in ("least_length", "is_prompt") and name not in batch.schema.names:
        return np.zeros(len(batch), SCHEMA.field(name).type.to_pandas_dtype())
    return batch[name].to_numpy(zero_copy_only=False, writable=True)  # A view would keep the batch in memory.


class Shard:
    def __init__(self, folder: Path) -> None:
        self.path = folder / TOKENS
        with pa.memory_map(str(self.path)) as mapped:
            self.file = mapped.read_buffer()
        self.table = pa.ipc.open_file(self.file).read_all()
        self._names = set(self.table.schema.names)

    def column(self, name: str) -> NDArray:
        return self.table[name].to_numpy()

    def row(self, index: int) -> int:
        return self.table["row"][index].as_py()

    def context(self, index: int) -> str | None:
        return self.table["context"][index].as_py() if "context" in self._names else None

    def document(self, index: int, start: int = 0, end: int | None = None) -> tuple[NDArray, NDArray]:
        """The ids and loss mask of part of a document."""
        ids, mask = (self.table[name][index].values[start:end] for name in ("input_ids", "loss_mask"))
        return self._ids(ids), mask.to_numpy(zero_copy_only=False)

    def sequences(self, index: int, start: int = 0, end: int | None = None) -> list[tuple[NDArray, NDArray]]:
        """The ids and mask of each of a document's sequences, cut to this range."""
        return [(ids, mask) for ids, mask, _ in self.sequences_with_sides(index, start, end)]

    def sequences_with_sides(
        self, index: int, start: int = 0, end: int | None = None
    ) -> list[tuple[NDArray, NDArray, Side]]:
        return [sequence[:3] for sequence in self.sequences_with_media(index, start, end)]

    def sequences_with_media(
        self, index: int, start: int = 0, end: int | None = None
    ) -> list[tuple[NDArray, NDArray, Side, tuple[Media, ...]]]:
        """As `sequences`, with sides and images. Of several, one that the cut leaves no target is omitted."""
        breaks = self._listed("breaks", index)
        sides = [*map(Side, self._listed("sides", index))] or [Side.NONE] * (len(breaks) + 1)
        media = [media_within(images, start, end or NEVER) for images in self.media(index)] or [()] * len(
            sides
        )
        if not breaks:
            return [(*self.document(index, start, end), sides[0], media[0])]
        ids, masks = ([part[start:end] for part in np.split(array, breaks)] for array in self.document(index))
        return [sequence for sequence in zip(ids, masks, sides, media, strict=True) if sequence[1][1:].any()]

    def media(self, index: int) -> list[tuple[Media, ...]]:
        """The images of each of a document's sequences. The list is empty if it has none."""
        stored = "media" in self._names and self.table["media"][index].as_py()
        return [*map(loaded_media, json.loads(stored))] if stored else []

    def images(self) -> set[str]:
        """The hashes of all its images."""
        return {image.image for at in range(len(self.table)) for images in self.media(at) for image in images}

    def _ids(self, stored: pa.Array) -> NDArray[np.int64]:
        return stored.to_numpy().astype(np.int64)

    def _listed(self, name: str, index: int) -> list[int]:
        return self.table[name][index].as_py() if name in self._names else []


def read_columns(folder: Path, names: list[str]) -> list[NDArray]:
    """Reads without mapping, so that the tokens stay out of this process's memory."""
    columns = [[np.empty(0, SCHEMA.field(name).type.to_pandas_dtype())] for name in names]
    with pa.OSFile(str(folder / TOKENS)) as file:
        reader = pa.ipc.open_file(file)
        for batch in map(reader.get_batch, range(reader.num_record_batches)):
            for parts, name in zip(columns, names, strict=True):
                parts.append(_column(batch, name))
    return [np.concatenate(parts) for parts in columns]
