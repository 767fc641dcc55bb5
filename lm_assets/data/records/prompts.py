"""Turns a row into a prompt for the model to answer, with the row's own answer if it has one."""

import json
from dataclasses import replace
from typing import Any

from lm_assets.data.limits import BadRow
from lm_assets.data.records import flags, shapes
from lm_assets.data.records.fields import Fields, UnknownShape, field_name, fields_of, listed
from lm_assets.data.records.record import Message, Record, as_structure, as_text
from lm_assets.data.records.shapes import Seen
from lm_assets.recipe.schema import Columns

_REFERENCES = ("solution", "ground_truth", "reference", "target", "expected")
_WEIGHTS = ("weight", "train", *flags.ROW_WEIGHTS)
_OUR_MARKS = ("weight", "untrained", "untrained_reasoning", "instruction", "input")


def to_prompts(value: Any, columns: Columns | None, seen: Seen) -> list[Record]:
    """No field is unused, since a reward may read any of them."""
    if shapes.is_blank(value):
        return []
    row = shapes.flattened(_with_names(value), columns)
    fields = _fields(row, columns)
    named, held = dict(fields.named), shapes.held_fields(row, fields)
    shapes.obey_the_row(row, fields, held, Seen())
    if "text" in held:
        held["prompt"], named["prompt"] = held.pop("text"), named["text"]
    given = held.pop("completion", None)
    for role in ("chosen", "rejected", "reasoning"):
        held.pop(role, None)
    role = "messages" if "messages" in held else "prompt"
    if role not in held:
        raise BadRow(_no_prompt(row))
    turns = as_structure(held[role], named[role]) if role == "messages" else held[role]
    replied = shapes.is_messages(turns) and not shapes.awaits_a_reply(turns)
    if replied:
        held["messages"], named["messages"] = turns, named[role]
    else:  # A conversation is read as far as a reply, so it is lent one.
        held["completion"], named["completion"] = "?", "answer"
    record = shapes.answered(held, named, Seen())
    assert record.messages
    *asked, last = record.messages
    if last["role"] != "assistant" or all(turn["role"] == "system" for turn in asked):
        raise BadRow("has no question to answer; add one or remove the row")
    reference = _reference(given) or (last["content"] if replied else "")
    reply = [{"role": "assistant", "content": reference}] if reference.strip() else []
    return [Record(messages=asked + reply, tools=record.tools, fields=whole_row(value))]


def whole_row(value: Any) -> str:
    """As JSON, for the user's functions."""
    return json.dumps(_with_names(value), default=str)


def _with_names(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {"messages" if isinstance(value, list) else "text": value}


def plain_messages(messages: list[Message]) -> list[Message]:
    return [{key: item for key, item in turn.items() if key not in _OUR_MARKS} for turn in messages]


def parted(record: Record) -> tuple[list[Message], str | None]:
    """A prompt's messages, and the answer that its row gives."""
    assert record.messages
    *asked, last = record.messages
    return (asked, last["content"]) if last["role"] == "assistant" else (record.messages, None)


def context(record: Record) -> str:
    """All that a reward may know of a row. It is in the hash of the row's tokens, so its form is fixed."""
    asked, reference = parted(record)
    return json.dumps([plain_messages(asked), reference, json.loads(record.fields or "{}")])


def _fields(row: dict[str, Any], columns: Columns | None) -> Fields:
    """A label judges an answer, and none is learned here, so only a row's weight keeps it out."""
    shaped = bool(columns and columns.gives_shape)
    try:
        fields = fields_of((*row, _REFERENCES[0]) if not shaped else tuple(row), columns)
    except UnknownShape:
        raise BadRow(_no_prompt(row)) from None
    named = dict(fields.named)
    if not shaped and field_name(named.get("completion", _REFERENCES[0])) == _REFERENCES[0]:
        present = {field_name(key): key for key in row}
        present = {name: key for name, key in present.items() if not (columns and key in columns.ignore)}
        named.pop("completion", None)
        if found := next((present[name] for name in _REFERENCES if name in present), None):
            named["completion"] = found
    return replace(fields, named=named, thumbs=tuple(k for k in fields.thumbs if field_name(k) in _WEIGHTS))


def _no_prompt(row: dict[str, Any]) -> str:
    return (
        f"none of its fields ({listed(row)}) is known as a prompt; add to the source "
        f"`columns: {{prompt: {next(iter(row))}}}`, naming the right one"
    )


def _reference(given: Any) -> str:
    """An answer that is no text, such as a list of tests, is left to the user's rewards."""
    if shapes.is_messages(given):
        given = given[-1].get("content")
    return as_text(given, "") if isinstance(given, str | int | float) else ""
