"""Names a row by the hash of its content, so that the name outlasts edits to the rest of its file."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray


def row_id(record_hash: int) -> str:
    """The prefix keeps YAML from reading it as a number."""
    return f"row-{record_hash:016x}"


def record_hashes(ids: Iterable[str]) -> NDArray[np.uint64]:
    return np.array([int(name.removeprefix("row-"), 16) for name in ids], np.uint64)
