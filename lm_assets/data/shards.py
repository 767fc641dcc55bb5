"""The shard format: one file's documents as tokens, end to end, in memory-mappable Arrow."""

from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

TOKENS = "tokens.arrow"
SCHEMA = pa.schema(
    [
        ("row", pa.int64()),
        ("hash", pa.uint64()),
        ("chat", pa.bool_()),
        ("length", pa.int32()),
        ("targets", pa.int32()),
        ("input_ids", pa.large_list(pa.uint32())),
        ("loss_mask", pa.large_list(pa.bool_())),
    ],
    metadata={"format_version": "1"},
)


def shard_batch(
    rows: list[int], hashes: list[int], chats: list[bool], lengths: NDArray, ids: NDArray, mask: NDArray
) -> pa.RecordBatch:
    offsets = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
    targets = np.diff(np.concatenate([[0], np.cumsum(mask, dtype=np.int32)])[offsets]).astype(np.int32)
    lists = [pa.LargeListArray.from_arrays(offsets, values) for values in (ids, mask)]
    return pa.record_batch([rows, hashes, chats, lengths, targets, *lists], schema=SCHEMA)


class Shard:
    def __init__(self, folder: Path) -> None:
        self.path = folder / TOKENS
        with pa.memory_map(str(self.path)) as mapped:
            self.table = pa.ipc.open_file(mapped).read_all()

    def column(self, name: str) -> NDArray:
        return self.table[name].to_numpy()

    def document(self, index: int, start: int = 0, end: int | None = None) -> tuple[NDArray, NDArray]:
        """The ids and loss mask of part of a document."""
        ids, mask = (self.table[name][index].values[start:end] for name in ("input_ids", "loss_mask"))
        return ids.to_numpy().astype(np.int64), mask.to_numpy(zero_copy_only=False)


def read_columns(folder: Path, names: list[str]) -> list[NDArray]:
    """Reads without mapping, so that the tokens stay out of this process's memory."""
    columns = [[np.empty(0, SCHEMA.field(name).type.to_pandas_dtype())] for name in names]
    with pa.OSFile(str(folder / TOKENS)) as file:
        reader = pa.ipc.open_file(file)
        for batch in map(reader.get_batch, range(reader.num_record_batches)):
            for parts, name in zip(columns, names, strict=True):
                # A view would keep the whole batch alive.
                parts.append(batch[name].to_numpy(zero_copy_only=False, writable=True))
    return [np.concatenate(parts) for parts in columns]
