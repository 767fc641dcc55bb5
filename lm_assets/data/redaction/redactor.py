"""Replaces what the detectors find in a record."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from lm_assets.data.records.record import Message, Record
from lm_assets.data.redaction.credentials import Credentials
from lm_assets.data.redaction.detector import CONTENT, Detector, Match, screened
from lm_assets.data.redaction.personal_data import PersonalData
from lm_assets.recipe.schema import Data

Matches = dict[str, list[Match]]
"""By the text that they are in. A text's matches are in order, and do not overlap."""


@dataclass(frozen=True)
class Redactor:
    detectors: tuple[Detector, ...] = (Credentials(),)

    @classmethod
    def of(cls, data: Data) -> "Redactor":
        credentials = [Credentials()] if data.credentials == "redact" else []
        personal = [PersonalData(frozenset(data.redact))] if data.redact else []
        return cls((*credentials, *personal))

    def text(self, text: str) -> str:
        return _replaced(text, self._matches(text))

    def batch(self, batch: pa.RecordBatch) -> tuple[pa.RecordBatch, list[dict[str, Any]]]:
        """Redacts a corpus's records. Also returns the `row` and the `kinds` of each that it changes."""
        suspects: dict[int, list[Detector]] = {}
        for detector in self.detectors:
            for at in screened(batch, detector):
                suspects.setdefault(at, []).append(detector)
        if not suspects:
            return batch, []
        rows, entries = batch.to_pylist(), []
        for at, detectors in sorted(suspects.items()):
            stored = Record.loaded(*(rows[at][name] for name in CONTENT))
            record, kinds = Redactor(tuple(detectors)).record(stored)
            if kinds:
                rows[at] |= record.stored()
                entries.append({"row": rows[at]["row"], "kinds": kinds})
        return pa.RecordBatch.from_pylist(rows, batch.schema), entries

    def record(self, record: Record) -> tuple[Record, list[str]]:
        """A redacted copy, and the kinds of what was replaced."""
        conversations = [record.messages, record.chosen, record.rejected]
        others = [record.text, record.tools, record.fields and json.loads(record.fields)]
        matches = self._matches([conversations, others])
        text, tools, fields = _replaced(others, matches)
        messages, chosen, rejected = (
            turns and [_replaced_message(message, matches) for message in turns] for turns in conversations
        )
        kinds = sorted({match.kind for of_text in matches.values() for match in of_text})
        fields = record.fields and json.dumps(fields)
        return Record(text, messages, tools, None, chosen, rejected, fields, record.task), kinds

    def _matches(self, value: Any) -> Matches:
        """Matches that overlap are joined, under the first one's kind."""
        texts, matches = list(_texts(value)), Matches()
        found = [pair for detector in self.detectors for pair in detector.find(texts)]
        for text, match in sorted(found, key=lambda pair: pair[1].start):
            earlier = matches.setdefault(text, [])
            if earlier and match.start < earlier[-1].end:
                earlier[-1] = earlier[-1]._replace(end=max(match.end, earlier[-1].end))
            else:
                earlier.append(match)
        return matches


def _texts(value: Any) -> Iterator[str]:
    """A value's keys, texts and whole numbers, in order."""
    if isinstance(value, dict | list | tuple):
        for item in value.items() if isinstance(value, dict) else value:
            yield from _texts(item)
    elif isinstance(value, str | int):
        yield str(value)


def _replaced(value: Any, matches: Matches) -> Any:
    if isinstance(value, dict):
        return {_replaced(key, matches): _replaced(item, matches) for key, item in value.items()}
    if isinstance(value, list):
        return [_replaced(item, matches) for item in value]
    if not isinstance(value, str | int) or (text := str(value)) not in matches:
        return value
    parts, done = [], 0
    for match in matches[text]:
        parts += [text[done : match.start], match.replacement]
        done = match.end
    return "".join([*parts, text[done:]])


def _replaced_message(message: Message, matches: Matches) -> Message:
    redacted = _replaced(message, matches)
    if spans := message.get("untrained"):
        in_content = matches.get(message["content"], [])
        redacted["untrained"] = [[_moved(offset, in_content) for offset in span] for span in spans]
    return redacted


def _moved(offset: int, matches: list[Match]) -> int:
    """Where a place in a text is once its matches are replaced."""
    before = (match for match in matches if match.start < offset)
    return offset + sum(len(match.replacement) - (min(match.end, offset) - match.start) for match in before)
