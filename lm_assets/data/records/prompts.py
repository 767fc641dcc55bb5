"""Turns a row into a prompt for the model to answer, with its reference answer if it has one."""

import json
from dataclasses import replace
from typing import Any

from lm_assets.data.limits import BadRow
from lm_assets.data.records import flags, shapes
from lm_assets.data.records.fields import (
    ABSENT,
    REFERENCES,
    Fields,
    UnknownShape,
    field_name,
    field_of,
    fields_of,
    listed,
)
from lm_assets.data.records.record import IMAGE_MARK, Message, Record, as_structure, as_text
from lm_assets.data.records.shapes import Seen
from lm_assets.recipe.schema import Columns
from lm_assets.store.hashing import hash_value

_VERL_REFERENCE = "reward_model.ground_truth"
_INTERNAL_KEYS = ("weight", "untrained", "untrained_reasoning", "instruction", "input")


def to_prompts(value: Any, columns: Columns | None, seen: Seen) -> list[Record]:
    """The prompt in one row. No field is reported as unused, since a reward may read any of them."""
    if shapes.is_blank(value):
        return []
    row = shapes.flattened(_with_names(value), columns)
    fields = _fields(row, columns)
    names, values = dict(fields.names), shapes.role_values(row, fields)
    shapes.apply_row_flags(row, fields, values, Seen())
    if "text" in values:
        values["prompt"], names["prompt"] = values.pop("text"), names["text"]
    given = values.pop("completion", None)
    for role in ("chosen", "rejected", "reasoning"):
        values.pop(role, None)
    role = "messages" if "messages" in values else "prompt"
    if role not in values:
        raise _NoPrompt(row)
    turns = as_structure(values[role], names[role]) if role == "messages" else values[role]
    replied = shapes.is_messages(turns) and not shapes.awaits_a_reply(turns)
    if replied:
        values["messages"], names["messages"] = turns, names[role]
    else:  # The parser needs a final assistant turn, so add a placeholder.
        values["completion"], names["completion"] = "?", "answer"
    record = shapes.to_conversation(values, names, Seen())
    assert record.messages
    *prompt, last = record.messages
    if last["role"] != "assistant" or all(turn["role"] == "system" for turn in prompt):
        raise BadRow("has no question to answer", "add one or remove the row")
    reference = _reference(given) or (last["content"] if replied else "")
    reply = [{"role": "assistant", "content": reference}] if reference.strip() else []
    return [Record(messages=prompt + reply, tools=record.tools, fields=row_as_json(value))]


def to_tasks(value: Any, columns: Columns | None, seen: Seen) -> list[Record]:
    """A row for an environment. It needs no prompt, since `reset` may give one."""
    if shapes.is_blank(value):
        return []
    named = set(columns.roles.values()) if columns else ()
    filled = {key: item for key, item in _with_names(value).items() if item not in ("", None) or key in named}
    try:
        records = to_prompts(filled, columns, seen)
    except _NoPrompt:
        records = [Record(messages=[{"role": "user", "content": ""}])]
    fields = row_as_json(value)
    return [replace(record, fields=fields, task=hash_value(json.loads(fields))) for record in records]


def row_as_json(value: Any) -> str:
    """All of a row's fields, for the user's reward and metric functions."""
    return json.dumps(_with_names(value), default=str)


def _with_names(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {"messages" if isinstance(value, list) else "text": value}


def plain_messages(messages: list[Message]) -> list[Message]:
    return [{key: item for key, item in turn.items() if key not in _INTERNAL_KEYS} for turn in messages]


def with_image_markers(messages: list[Message]) -> list[Message]:
    """As a person or a user's function reads them, with `<image>` where each image is."""
    return [
        turn | {"content": turn["content"].replace(IMAGE_MARK, "<image>")} if "images" in turn else turn
        for turn in messages
    ]


def prompt_and_reference(record: Record) -> tuple[list[Message], str | None]:
    """A prompt's messages, and the answer that its row gives."""
    assert record.messages
    *prompt, last = record.messages
    return (prompt, last["content"]) if last["role"] == "assistant" else (record.messages, None)


def context(record: Record) -> str:
    """The messages, reference and fields for rewards, as JSON. It is hashed, so its form is fixed."""
    prompt, reference = prompt_and_reference(record)
    return json.dumps([plain_messages(prompt), reference, json.loads(record.fields or "{}")])


def _fields(row: dict[str, Any], columns: Columns | None) -> Fields:
    """The roles of a prompt's fields. Labels rate an answer, so only a weight excludes a prompt."""
    shaped = bool(columns and columns.gives_shape)
    try:
        fields = fields_of((*row, REFERENCES[0]) if not shaped else tuple(row), columns)
    except UnknownShape:
        raise _NoPrompt(row) from None
    names = dict(fields.names)
    if not shaped and field_name(names.get("completion", REFERENCES[0])) == REFERENCES[0]:
        present = {field_name(key): key for key in row}
        present = {name: key for name, key in present.items() if not (columns and key in columns.ignore)}
        names.pop("completion", None)
        if reference := next((present[name] for name in REFERENCES if name in present), None):
            names["completion"] = reference
        elif "reward_model" in present and _has(row, _VERL_REFERENCE):
            names["completion"] = _VERL_REFERENCE
    weights = tuple(key for key in fields.thumbs if field_name(key) in flags.WEIGHTS)
    return replace(fields, names=names, thumbs=weights)


def _has(row: dict[str, Any], name: str) -> bool:
    try:
        return field_of(row, name) is not ABSENT
    except BadRow:  # The field holds text that is not JSON.
        return False


class _NoPrompt(BadRow):
    def __init__(self, row: dict[str, Any]) -> None:
        first = next(iter(row))
        super().__init__(
            f"none of its fields ({listed(row)}) is known as a prompt",
            f"add to the source `columns: {{prompt: {first}}}`, naming the right one",
            {"prompt": first},
        )


def _reference(given: Any) -> str:
    """The reference answer as text. It is empty for any other value, such as a list of tests."""
    if shapes.is_messages(given):
        given = given[-1].get("content")
    return as_text(given, "") if isinstance(given, str | int | float) else ""
