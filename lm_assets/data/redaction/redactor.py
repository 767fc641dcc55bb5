"""Replaces what the detectors find in a record, and lists the rows in which they found something."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lm_assets.data.records.record import Message, Record
from lm_assets.data.redaction import credentials
from lm_assets.data.redaction.credentials import Match

PLACEHOLDER = "[REDACTED]"
REDACTED = "redacted.jsonl"
"""A line for each record that was changed, with its `row` and the `kinds` of what was replaced."""
_CONTENT = ("text", "messages", "tools", "more")


Detector = Callable[[bytes], list[Match]]
"""Searches a text, or many texts and JSON values with a line end after each."""


@dataclass(frozen=True)
class Redactor:
    detectors: tuple[Detector, ...] = (credentials.find,)

    @classmethod
    def of(cls, policy: str) -> "Redactor":
        """For a value of `data.credentials`."""
        return cls() if policy == "redact" else cls(())

    def text(self, text: str) -> str:
        return self._value(text, [])

    def batch(self, batch: pa.RecordBatch) -> tuple[pa.RecordBatch, list[dict[str, Any]]]:
        """Redacts a corpus's records. Also returns an entry of `REDACTED` for each that it changes."""
        if not (suspects := self._suspects(batch)):
            return batch, []
        rows, entries = batch.to_pylist(), []
        for row in (rows[at] for at in sorted(suspects)):
            record, kinds = self.record(Record.loaded(*(row[name] for name in _CONTENT)))
            if kinds:
                row |= record.stored()
                entries.append({"row": row["row"], "kinds": kinds})
        return pa.RecordBatch.from_pylist(rows, batch.schema), entries

    def _suspects(self, batch: pa.RecordBatch) -> set[int]:
        """Searches each column at once, which is far quicker than searching each record."""
        suspects, (nothing, line_end) = set[int](), pa.array(["", "\n"], pa.large_string())
        for column in (batch[name] for name in _CONTENT if batch[name].null_count < len(batch)):
            lines = pc.binary_join_element_wise(column, nothing, line_end, null_handling="replace")
            ends = np.frombuffer(lines.buffers()[1], np.int64, len(lines) + 1)[1:]
            data = lines.buffers()[2][: ends[-1]].to_pybytes()
            starts = [match.start for find in self.detectors for match in find(data)]
            suspects.update(ends.searchsorted(starts, "right").tolist())
        return suspects

    def record(self, record: Record) -> tuple[Record, list[str]]:
        kinds: list[str] = []
        text, tools, fields = self._value([record.text, record.tools, record.fields], kinds)
        messages, chosen, rejected = (
            turns and [self._message(message, kinds) for message in turns]
            for turns in (record.messages, record.chosen, record.rejected)
        )
        return Record(text, messages, tools, None, chosen, rejected, fields), sorted(set(kinds))

    def _message(self, message: Message, kinds: list[str]) -> Message:
        redacted = self._value(message, kinds)
        if spans := message.get("untrained"):
            matches = self._matches(message["content"])
            redacted["untrained"] = [[_moved(offset, matches) for offset in span] for span in spans]
        return redacted

    def _value(self, value: Any, kinds: list[str]) -> Any:
        if isinstance(value, dict):
            return {self._value(key, kinds): self._value(item, kinds) for key, item in value.items()}
        if isinstance(value, list):
            return [self._value(item, kinds) for item in value]
        if not isinstance(value, str):
            return value
        kept, done = [], 0
        for start, end, kind in self._matches(value):
            kept.append(value[done:start])
            kinds.append(kind)
            done = end
        return PLACEHOLDER.join([*kept, value[done:]])

    def _matches(self, text: str) -> list[Match]:
        """In order. Those that overlap are joined, under the first one's kind."""
        matches: list[Match] = []
        data = text.encode("ascii", "replace")  # One byte for each character, so that offsets are the text's.
        found = (match for find in self.detectors for match in find(data))
        for match in sorted(found, key=lambda match: match.start):
            if matches and match.start < matches[-1].end:
                matches[-1] = matches[-1]._replace(end=max(match.end, matches[-1].end))
            else:
                matches.append(match)
        return matches


def _moved(offset: int, matches: list[Match]) -> int:
    """Where a place in a text is once its matches are replaced."""
    before = (match for match in matches if match.start < offset)
    return offset + sum(len(PLACEHOLDER) - (min(match.end, offset) - match.start) for match in before)


def list_redactions(folder: Path, entries: list[dict[str, Any]]) -> None:
    if entries:
        with (folder / REDACTED).open("a") as file:
            file.writelines(json.dumps(entry) + "\n" for entry in entries)


def read_redactions(folder: Path) -> Iterator[dict[str, Any]]:
    if (path := folder / REDACTED).exists():
        with path.open() as lines:
            yield from map(json.loads, lines)
