"""Turns a row into its records, obeying or refusing each field that steers training."""

from dataclasses import dataclass, field
from typing import Any

from lm_assets.data.limits import BadRow
from lm_assets.data.records import flags
from lm_assets.data.records.conversations import EmptyReply, conversation
from lm_assets.data.records.fields import (
    ABSENT,
    REQUIRED,
    Fields,
    field_name,
    field_of,
    fields_of,
    listed,
)
from lm_assets.data.records.parts import plain_text
from lm_assets.data.records.record import Message, Record, as_structure, as_text
from lm_assets.recipe.schema import Columns


@dataclass
class Seen:
    """What the rows of a file have shown of its fields."""

    unused: set[str] = field(default_factory=set)
    required: set[str] = field(default_factory=set)
    """Those that gave a prompt, an answer, messages or a text."""


def to_records(value: Any, columns: Columns | None = None, seen: Seen | None = None) -> list[Record]:
    """The records in one row: none if it is empty, and several only for Self-Instruct's `instances`."""
    seen, shaped = seen or Seen(), bool(columns and columns.gives_shape)
    if not columns and isinstance(value, dict) and len(value) == 1 and isinstance(value.get("text"), str):
        value = value["text"]  # The usual row of a large corpus, spared the search for its shape.
        seen.required.add("text")
    if isinstance(value, str) and not shaped:
        return [Record(text=value)] if value.strip() else []
    if isinstance(value, list) and value:
        return [conversation(value, "", None, seen.unused)]
    if is_blank(value):
        return []
    if not isinstance(value, dict):
        raise BadRow("is a bare value, not a record with fields; remove it")
    instances = value.get("instances")
    if not shaped and "instruction" in value and instances and isinstance(instances, list):
        rest = {key: item for key, item in value.items() if key != "instances"}
        rows = [rest | (item if isinstance(item, dict) else {}) for item in instances]
        return [record for row in rows for record in to_records(row, columns, seen)]
    value = flattened(value, columns)
    fields = fields_of(tuple(value), columns)
    named, held = fields.named, held_fields(value, fields)
    seen.unused |= (fields.unused | {named["rejected"]}) if "rejected" in named else fields.unused
    seen.required.update(named[role] for role in REQUIRED if role in named)
    obey_the_row(value, fields, held, seen)
    if "text" in held:
        return to_records(as_text(held["text"], named["text"]))
    return [answered(held, named, seen)]


def is_blank(value: Any) -> bool:
    items = value.values() if isinstance(value, dict) else [value]
    return value == [] or all(item is None or (isinstance(item, str) and not item.strip()) for item in items)


def flattened(row: dict[str, Any], columns: Columns | None) -> dict[str, Any]:
    """OpenAI's pairs have their messages and tools under `input`."""
    inner = row.get("input")
    if isinstance(inner, dict) and "messages" in inner and not (columns and columns.gives_shape):
        return inner | {key: item for key, item in row.items() if key != "input"}
    return row


def held_fields(row: dict[str, Any], fields: Fields) -> dict[str, Any]:
    """The row's value for each role that it has."""
    held = {role: field_of(row, name) for role, name in fields.named.items()}
    for role in (*REQUIRED, "label", "chosen"):
        if held.get(role) is ABSENT:
            raise BadRow(
                f"has no field `{fields.named[role]}`; its fields are {listed(row)}. "
                "Add it, or mend `columns`"
            )
    return {role: item for role, item in held.items() if item is not ABSENT}


def answered(held: dict[str, Any], named: dict[str, str], seen: Seen) -> Record:
    turns = _with_reasoning(_turns(held, named, seen), held, named)
    system = plain_text(held.get("system"), named.get("system", ""))
    return conversation(turns, system, held.get("tools"), seen.unused)


def obey_the_row(row: dict[str, Any], fields: Fields, held: dict[str, Any], seen: Seen) -> None:
    for key in fields.media:
        if row[key] not in (None, "", "[]", [], {}):
            raise BadRow(
                f"has `{key}`, and only text is trained on; remove the row, "
                f"or add `columns: {{ignore: [{key}]}}` to the source"
            )
    label = {fields.named["label"]: held["label"]} if "label" in held else {}
    for key, value in ({key: row[key] for key in fields.thumbs} | label).items():
        if (verdict := flags.yes_or_no(value)) is False:
            raise flags.LeftOut(
                f"its `{key}` is {str(value).strip().lower()}, so it is not to be learned", key
            )
        if verdict is None and (
            key in label or (value not in (None, "") and field_name(key) in flags.ROW_WEIGHTS)
        ):
            raise BadRow(
                f"its `{key}` is {str(value)[:40]!r}; use 1 or true to train on it, 0 or false not to"
            )
        if verdict is None and value not in (None, ""):
            seen.unused.add(key)


def _turns(held: dict[str, Any], named: dict[str, str], seen: Seen) -> Any:
    chosen = held.get("chosen") or None
    if "messages" in held:
        turns = as_structure(held["messages"], named["messages"])
        if chosen is None and held.get("completion") and awaits_a_reply(turns):
            return _followed_by(turns, held["completion"], named["completion"])
        seen.unused.update([named["completion"]] if "completion" in held else [])
        return (
            turns
            if chosen is None or not isinstance(turns, list)
            else _followed_by(turns, chosen, named["chosen"])
        )
    if chosen is not None and held.get("completion", chosen) != chosen:
        raise BadRow(
            f"has both `{named['completion']}` and `{named['chosen']}`; name the one to train on, as in "
            f"`columns: {{prompt: {named['prompt']}, completion: {named['chosen']}}}`"
        )
    role = "completion" if "completion" in held else "chosen"
    if "prompt" not in held:
        if not is_messages(held[role]):
            raise BadRow(
                f"has `{named[role]}` and no prompt; add `columns: {{text: {named[role]}}}` to the source"
            )
        return held[role]
    prompt, answer = held["prompt"], held[role]
    if is_messages(prompt) and answer:
        return _history(held.get("history")) + _followed_by(prompt, answer, named[role])
    request = _request(
        as_text(prompt, named["prompt"]), as_text(held.get("input"), named.get("input", "")), named
    )
    if is_messages(answer) or (isinstance(answer, dict) and role == "chosen"):
        return _history(held.get("history")) + _followed_by([request], answer, named[role])
    if not (answer := as_text(answer, named[role])).strip():
        raise EmptyReply(f"`{named[role]}` is empty; fill it in or remove the row")
    return [*_history(held.get("history")), request, {"role": "assistant", "content": answer}]


def _followed_by(prompt: list[Any], answer: Any, name: str) -> list[Any]:
    """Replies within the prompt are its context, and are not trained on."""
    if isinstance(answer, dict):
        answer = [answer]
    elif not is_messages(answer):
        answer = [{"role": "assistant", "content": as_text(answer, name)}]
    if asks(answer[0]):  # It is the whole conversation.
        return answer
    if prompt and not awaits_a_reply(prompt) and _said(prompt[-1]) == _said(answer[0]):
        return prompt
    replies = [turn | {"weight": 0} if isinstance(turn, dict) and not asks(turn) else turn for turn in prompt]
    return replies + answer


_ASKERS = ("system", "developer", "user", "human", "tool", "observation", "function")


def _speaker(turn: Any) -> str:
    fields = {field_name(key): value for key, value in turn.items()} if isinstance(turn, dict) else {}
    return str(fields.get("role") or fields.get("from")).strip().lower()


def _said(turn: Any) -> Any:
    return turn.get("content") or turn.get("value") or turn if isinstance(turn, dict) else turn


def ends_with(turns: list[Any], answer: Any) -> bool:
    return _said(turns[-1]) == _said(answer[-1] if is_messages(answer) else answer)


def asks(turn: Any) -> bool:
    return _speaker(turn) in _ASKERS


def awaits_a_reply(turns: Any) -> bool:
    return is_messages(turns) and asks(turns[-1])


def is_messages(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and _speaker(value[0]) != "none"


def _with_reasoning(turns: Any, held: dict[str, Any], named: dict[str, str]) -> Any:
    """A row's own reasoning is that of its last reply."""
    if held.get("reasoning") in (None, "") or isinstance(held["reasoning"], bool) or not is_messages(turns):
        return turns
    if awaits_a_reply(turns) or not isinstance(turns[-1], dict):
        raise BadRow(f"has `{named['reasoning']}` and no reply after it; write one or remove the row")
    return [*turns[:-1], turns[-1] | {"chain_of_thought": as_text(held["reasoning"], named["reasoning"])}]


def _history(history: Any) -> list[Message]:
    pairs = as_structure(history, "history") or []
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise BadRow("`history` is not a list of [prompt, answer] pairs; mend it")
    roles = ("user", "assistant")
    return [{"role": role, "content": text} for pair in pairs for role, text in zip(roles, pair, strict=True)]


def _request(prompt: str, context: str, named: dict[str, str]) -> Message:
    if not (prompt + context).strip():
        raise BadRow(f"`{named['prompt']}` is empty; fill it in or remove the row")
    if prompt.strip() and context.strip():
        # The Alpaca templates lay these two out under headings of their own.
        return {"role": "user", "content": f"{prompt}\n\n{context}", "instruction": prompt, "input": context}
    return {"role": "user", "content": prompt if prompt.strip() else context}
