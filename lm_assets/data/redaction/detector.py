"""What a `Redactor` needs of anything that finds text to replace."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

CONTENT = ("text", "messages", "tools", "more")
"""The columns of a corpus that hold the user's text."""
PLACEHOLDER = "[REDACTED]"


class Match(NamedTuple):
    start: int
    end: int
    kind: str
    replacement: str = PLACEHOLDER


class Detector(Protocol):
    def screen(self, data: bytes) -> Iterable[int]:
        """A quick search of many texts and JSON values, for a place in each that `find` should be given."""

    def find(self, texts: list[str]) -> Iterator[tuple[str, Match]]:
        """Searches the texts of one record, given in order. Each match comes with the text that it is in."""


def screened(batch: pa.RecordBatch, detector: Detector) -> list[int]:
    """The records worth searching. Screening a whole column is far quicker than searching each record."""
    records, (nothing, line_end) = set[int](), pa.array(["", "\n"], pa.large_string())
    for column in (batch[name] for name in CONTENT if batch[name].null_count < len(batch)):
        lines = pc.binary_join_element_wise(column, nothing, line_end, null_handling="replace")
        ends = np.frombuffer(lines.buffers()[1], np.int64, len(lines) + 1)[1:]
        places = detector.screen(lines.buffers()[2][: ends[-1]].to_pybytes())
        records.update(ends.searchsorted(np.fromiter(places, np.int64), "right").tolist())
    return sorted(records)
