"""Streams Parquet and Arrow files, whose encodings can repeat a value without storing it again."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from lm_assets.data import limits
from lm_assets.data.limits import BadRow, Row
from lm_assets.data.readers.json_rows import JsonLine

# A larger column chunk holds mostly plain values, and is measured as it streams.
_MEASURED_BYTES = 2 * limits.RECORD_CHARACTERS


def columnar_rows(path: Path, kind: str, on_position: Callable[[int], None]) -> Iterator[Row]:
    size = path.stat().st_size
    with pa.OSFile(str(path)) as stored:
        if kind == "parquet":
            file = pq.ParquetFile(stored, buffer_size=1 << 20, pre_buffer=False)
            _check_parquet(stored, file.metadata, size)
            batches = file.iter_batches(batch_size=32, use_threads=False)
        elif stored.read_at(6, 0) == b"ARROW1":
            stored.seek(0)
            file = pa.ipc.open_file(stored)
            batches = (file.get_batch(i) for i in range(file.num_record_batches))
        else:
            stored.seek(0)
            batches = pa.ipc.open_stream(stored)
        expanded = done = 0
        clean = None
        for batch in batches:
            limits.check_expansion(size, expanded := expanded + sum(map(_decoded_size, batch.columns)))
            clean = clean or _cleaner(pa.struct(batch.schema))
            for start in range(0, len(batch), 256):
                for row in batch.slice(start, 256).to_pylist(maps_as_pydicts="lossy"):
                    try:
                        yield 0, clean(row)
                    except BadRow as fault:
                        yield 0, fault
            done += len(batch)
            on_position(size * done // file.metadata.num_rows if kind == "parquet" else stored.tell())


def _check_parquet(stored: Any, metadata: Any, size: int) -> None:
    """Checks the decoded size without decoding dictionaries, where even one row could fill memory."""
    groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    limits.check_expansion(size, sum(group.total_byte_size for group in groups))
    leaves = range(metadata.num_columns)
    file, expanded = pq.ParquetFile(stored, metadata=metadata, read_dictionary=list(leaves)), 0
    for index, group in enumerate(groups):
        for leaf, chunk in enumerate(map(group.column, leaves)):
            width = max(metadata.schema.column(leaf).length, 1)
            limits.check_expansion(size, expanded := expanded + chunk.num_values * width)
            repeats = chunk.physical_type == "BYTE_ARRAY" and any("DICT" in name for name in chunk.encodings)
            if repeats and chunk.total_uncompressed_size <= _MEASURED_BYTES:
                (column,) = file.reader.read_row_group(index, [leaf], use_threads=False).columns
                limits.check_expansion(size, expanded := expanded + sum(map(_decoded_size, column.chunks)))


def _decoded_size(array: Any) -> int:
    """Estimates an array's size in bytes once its repeated values are decoded."""
    if isinstance(array, pa.DictionaryArray):
        return _dictionary_size(array.dictionary, array.indices)
    if isinstance(array, pa.RunEndEncodedArray):
        return len(array) * _decoded_size(array.values) // max(len(array.values), 1)
    if isinstance(array, pa.StringViewArray | pa.BinaryViewArray) and len(array):
        views = np.frombuffer(array.buffers()[1], np.uint32, 4 * len(array), 16 * array.offset)
        return int(views[::4][array.is_valid().to_numpy(zero_copy_only=False)].sum())
    if isinstance(array, pa.StructArray):
        return sum(map(_decoded_size, array.flatten()))
    if isinstance(array, pa.MapArray):
        return _decoded_size(array.values)
    if isinstance(array, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
        return _decoded_size(array.flatten())
    return _decoded_size(array.storage) if isinstance(array, pa.ExtensionArray) else array.nbytes


def _dictionary_size(values: Any, indices: Any) -> int:
    if isinstance(values, pa.BinaryArray | pa.LargeBinaryArray | pa.StringArray | pa.LargeStringArray):
        return pc.sum(pc.binary_length(values).take(indices)).as_py() or 0
    return len(indices) * _decoded_size(values) // max(len(values), 1)


def _cleaner(kind: Any) -> Callable[[Any], Any]:
    """A function that drops the null fields of a value of this type, and parses its JSON-typed fields."""
    if isinstance(kind, pa.JsonType):
        return lambda text: JsonLine(text).parse()
    if "arrow.json" not in str(kind):
        return _without_nulls
    if pa.types.is_struct(kind):
        fields = {field.name: _cleaner(field.type) for field in kind}
        return lambda row: {key: fields[key](item) for key, item in row.items() if item is not None}
    if isinstance(kind, pa.MapType) or not hasattr(kind, "value_type"):
        return _without_nulls
    inner = _cleaner(kind.value_type)
    return lambda items: [None if item is None else inner(item) for item in items]


def _without_nulls(value: Any) -> Any:
    """Arrow gives every struct the fields of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
