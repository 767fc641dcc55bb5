"""Reads a file's rows as conversations that await a reply. Any answer in a row is left out."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lm_assets.assets.data.packed_shards import shard_origin
from lm_assets.data.limits import BadFile, BadRow
from lm_assets.data.readers.json_rows import JsonLine
from lm_assets.data.readers.rows import read_rows
from lm_assets.data.records import flags, prompts, shapes
from lm_assets.data.records.fields import ABSENT, field_of
from lm_assets.data.records.formats import formatted
from lm_assets.data.records.record import Message, Record
from lm_assets.errors import UserError
from lm_assets.recipe.schema import Columns, Source
from lm_assets.store.result import Result
from lm_assets.store.store import Store

_ASKING = ("text", "messages", "prompt", "input", "history", "system", "tools")


@dataclass
class PromptRow:
    place: str
    fields: dict[str, Any]
    messages: list[Message]
    tools: list[Any] | None = None
    fault: BadRow | None = None


@dataclass(frozen=True)
class PromptFile:
    path: Path
    source: Source
    format_code: str | None
    system: str | None
    trained_columns: list[Columns]
    """The `columns` of the model's training sources. They apply to a row that has their prompt's field."""

    def __iter__(self) -> Iterator[PromptRow]:
        source = self.source
        hinted = replace(source, columns=source.columns or self._header_hint())
        try:
            for number, (line, written) in enumerate(read_rows(self.path, hinted, lambda _: None), 1):
                place = f"row {number}" + (f" (line {line})" if line not in (0, number) else "")
                row = PromptRow(place, {}, [])
                try:
                    if isinstance(written, BadRow):
                        raise written
                    value = written.parse() if isinstance(written, JsonLine) else written
                    if shapes.is_blank(value):
                        continue
                    row.fields = _as_json(value)
                    row.messages, row.tools = self._conversation(value)
                except BadRow as fault:
                    row.fault = fault
                yield row
        except BadFile as fault:
            raise UserError(f"{self.path}: {fault}.") from None

    def _header_hint(self) -> Columns | None:
        """The readers find a table's header by the names that they know."""
        for columns in self.trained_columns:
            with suppress(BadFile, StopIteration):
                first = next(read_rows(self.path, replace(self.source, columns=columns), lambda _: None))
                if _fits(first[1], columns):
                    return columns
        return None

    def _conversation(self, value: Any) -> tuple[list[Message], list[Any] | None]:
        if self.source.format:
            value = formatted(self.source.format, self.format_code, value)
        columns = self.source.columns or next((c for c in self.trained_columns if _fits(value, c)), Columns())
        # What keeps a row out of training does not keep it from being answered.
        columns = replace(columns, ignore=(*columns.ignore, *flags.THUMBS, *flags.ROW_WEIGHTS))
        record = _record(value, columns)
        messages = prompts.prompt_and_reference(record)[0]
        if self.system and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self.system}, *messages]
        return messages, record.tools


def columns_of_training(store: Store, model: Result) -> list[Columns]:
    """The parts of its sources' `columns` that make a prompt."""
    index = store.manifest("training_set", model.manifest["inputs"]["training_set"])
    mappings = []
    for fingerprint, *_ in index["inputs"]["packed_shards"] if index else ():
        shard = store.manifest("packed_shards", fingerprint)
        corpus = shard and shard_origin(store, shard)[0]
        named: Any = corpus["settings"].get("source.columns", {}) if corpus else {}
        mappings.append(Columns(**{role: named.get(role) for role in _ASKING}))
    return [columns for columns in dict.fromkeys(mappings) if columns.gives_shape]


def _fits(value: Any, columns: Columns) -> bool:
    return field_of(value, str(columns.prompt or columns.messages or columns.text)) is not ABSENT


def _record(value: Any, columns: Columns) -> Record:
    records: list[Record] = []
    if not columns.prompt:
        with suppress(BadRow):  # Some shapes are known only with their answers.
            records = shapes.to_records(value, columns)
    if not (records and (turns := records[0].messages) and turns[1:] and turns[-1]["role"] == "assistant"):
        records = prompts.to_prompts(value, columns, shapes.Seen())
    if len(records) != 1:
        raise BadRow(f"holds {len(records)} prompts, not one", "give each a row of its own")
    return records[0]


def _as_json(value: Any) -> dict[str, Any]:
    """The row as JSON values: dates and the like as text, and null for NaN and infinity."""

    def as_text(item: Any) -> str:
        if isinstance(item, BadRow):
            raise item
        return str(item)

    row = value if isinstance(value, dict) else {"messages" if isinstance(value, list) else "text": value}
    try:
        text = json.dumps(row, ensure_ascii=False, default=as_text).encode()
    except UnicodeEncodeError:
        raise BadRow("is not valid Unicode", "save the file as UTF-8, or name its `encoding`") from None
    return json.loads(text, parse_constant=lambda _: None)
