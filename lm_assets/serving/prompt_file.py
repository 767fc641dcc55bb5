"""Reads a file's rows as conversations that await a reply. Any answer in a row is left out."""

import base64
import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from lm_assets.assets.data.packed_shards import shard_origin
from lm_assets.data.images.reading import ImageReader, LocalFolder
from lm_assets.data.images.rows import RowImages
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

_ASKING = ("text", "messages", "prompt", "input", "history", "system", "tools", "image")


@dataclass
class PromptRow:
    place: str
    fields: dict[str, Any]
    messages: list[Message]
    tools: list[Any] | None = None
    fault: BadRow | None = None
    pictures: dict[str, bytes] = field(default_factory=dict)
    """The bytes of its images, by their hashes."""


@dataclass(frozen=True)
class PromptFile:
    path: Path
    source: Source
    format_code: str | None
    system: str | None
    trained_columns: list[Columns]
    """The `columns` of the model's training sources. They apply to a row that has their prompt's field."""
    why_blind: str | None = ""
    """Why the model cannot be shown images. They are read only where this is None."""

    def __iter__(self) -> Iterator[PromptRow]:
        for row, value in self._values():
            try:
                if not row.fault:
                    self._read_conversation(row, *self._with_columns(value))
            except BadRow as fault:
                row.fault = fault
            yield row

    def has_images(self) -> bool:
        """It reads none of them."""
        for row, value in self._values():
            with suppress(BadRow):
                if not row.fault and RowImages.of(*self._with_columns(value)).sources:
                    return True
        return False

    def _values(self) -> Iterator[tuple[PromptRow, Any]]:
        source = self.source
        hinted = replace(source, columns=source.columns or self._header_hint())
        try:
            for number, (line, written) in enumerate(read_rows(self.path, hinted, lambda _: None), 1):
                place = f"row {number}" + (f" (line {line})" if line not in (0, number) else "")
                row, value = PromptRow(place, {}, []), None
                try:
                    if isinstance(written, BadRow):
                        raise written
                    value = written.parse() if isinstance(written, JsonLine) else written
                    if shapes.is_blank(value):
                        continue
                    row.fields = _as_json(value)
                except BadRow as fault:
                    row.fault = fault
                yield row, value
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

    def _with_columns(self, value: Any) -> tuple[Any, Columns]:
        if self.source.format:
            value = formatted(self.source.format, self.format_code, value)
        trained = (columns for columns in self.trained_columns if _fits(value, columns))
        return value, self.source.columns or next(trained, Columns())

    def _read_conversation(self, row: PromptRow, value: Any, columns: Columns) -> None:
        if self.why_blind is None:
            images, reader = RowImages.of(value, columns), ImageReader(LocalFolder(self.path.parent))
            record = _record(images.row, images.columns or Columns())
            images.attach(record, lambda source: reader.load(source, row.pictures.__setitem__))
        else:
            record = self._text_record(value, columns)
        row.messages, row.tools = prompts.prompt_and_reference(record)[0], record.tools
        if self.system and row.messages[0]["role"] != "system":
            row.messages = [{"role": "system", "content": self.system}, *row.messages]

    def _text_record(self, value: Any, columns: Columns) -> Record:
        unseen = BadRow(
            f"has an image, and the model cannot see ({self.why_blind})",
            "name another model, or leave the image's field out with `--columns ignore=FIELD`",
        )
        if columns.image:
            raise unseen
        try:
            return _record(value, columns)
        except BadRow as fault:
            raise (unseen if RowImages.of(value, columns).sources else fault) from None


def columns_of_training(store: Store, model: Result) -> list[Columns]:
    """The parts of its sources' `columns` that make a prompt."""
    index = store.manifest("training_set", model.manifest["inputs"]["training_set"])
    mappings = []
    for fingerprint, *_ in index["inputs"]["packed_shards"] if index else ():
        shard = store.manifest("packed_shards", fingerprint)
        corpus = shard and shard_origin(store, shard)[0]
        named: Any = corpus["settings"].get("source.columns", {}) if corpus else {}
        mappings.append(Columns(**{role: named.get(role) for role in _ASKING}))
    return [columns for columns in dict.fromkeys(mappings) if columns.gives_shape or columns.image]


def _fits(value: Any, columns: Columns) -> bool:
    return (
        field_of(value, str(columns.prompt or columns.messages or columns.text or columns.image))
        is not ABSENT
    )


def _record(value: Any, columns: Columns) -> Record:
    # What keeps a row out of training does not keep it from being answered.
    columns = replace(columns, ignore=(*columns.ignore, *flags.THUMBS, *flags.ROW_WEIGHTS))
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
    """The row as JSON values: bytes in Base64, dates and the like as text, and null for NaN and infinity."""

    def as_text(item: Any) -> str:
        if isinstance(item, BadRow):
            raise item
        return base64.b64encode(item).decode() if isinstance(item, bytes) else str(item)

    row = value if isinstance(value, dict) else {"messages" if isinstance(value, list) else "text": value}
    try:
        text = json.dumps(row, ensure_ascii=False, default=as_text).encode()
    except UnicodeEncodeError:
        raise BadRow("is not valid Unicode", "save the file as UTF-8, or name its `encoding`") from None
    return json.loads(text, parse_constant=lambda _: None)
