"""Turns a row into its records, applying or refusing each field that affects training."""

import json
import math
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
from lm_assets.data.records.labels import BesideText
from lm_assets.data.records.parts import plain_text
from lm_assets.data.records.record import Message, Record, as_structure, as_text
from lm_assets.recipe.schema import Columns


@dataclass
class Seen:
    """The field names seen so far in a file's rows."""

    unused: set[str] = field(default_factory=set)
    required: set[str] = field(default_factory=set)
    """The fields that held a prompt, an answer, messages or a text."""
    beside_text: BesideText = field(default_factory=BesideText)


def to_records(value: Any, columns: Columns | None = None, seen: Seen | None = None) -> list[Record]:
    """The records in one row: none if it is empty, and several only for Self-Instruct's `instances`."""
    seen, shaped = seen or Seen(), bool(columns and columns.gives_shape)
    if not columns and isinstance(value, dict) and len(value) == 1 and isinstance(value.get("text"), str):
        value = value["text"]  # A fast path for the usual row of a large corpus.
        seen.required.add("text")
    if isinstance(value, str) and not shaped:
        return [Record(text=value)] if value.strip() else []
    if isinstance(value, list) and value:
        return [conversation(value, "", None, seen.unused)]
    if is_blank(value):
        return []
    if not isinstance(value, dict):
        raise BadRow("is a bare value, not a record with fields", "remove it")
    instances = value.get("instances")
    if not shaped and "instruction" in value and instances and isinstance(instances, list):
        rest = {key: item for key, item in value.items() if key != "instances"}
        rows = [rest | (item if isinstance(item, dict) else {}) for item in instances]
        return [record for row in rows for record in to_records(row, columns, seen)]
    value = flattened(value, columns)
    fields = fields_of(tuple(value), columns)
    names, values = fields.names, role_values(value, fields)
    seen.unused |= (fields.unused | {names["rejected"]}) if "rejected" in names else fields.unused
    seen.required.update(names[role] for role in REQUIRED if role in names)
    apply_row_flags(value, fields, values, seen)
    if "text" in values:
        text = as_text(values["text"], names["text"])
        if not shaped:
            seen.beside_text.add(value, names["text"], text, fields.unused)
        return [Record(text=text)] if text.strip() else []
    if "chosen" in values:
        check_ratings(value, fields)
    return [to_conversation(values, names, seen)]


def is_blank(value: Any) -> bool:
    items = value.values() if isinstance(value, dict) else [value]
    return value == [] or all(item is None or (isinstance(item, str) and not item.strip()) for item in items)


def flattened(row: dict[str, Any], columns: Columns | None) -> dict[str, Any]:
    """OpenAI's pairs have their messages and tools under `input`."""
    inner = row.get("input")
    if isinstance(inner, dict) and "messages" in inner and not (columns and columns.gives_shape):
        return inner | {key: item for key, item in row.items() if key != "input"}
    return row


def role_values(row: dict[str, Any], fields: Fields) -> dict[str, Any]:
    """The row's value for each role that it has."""
    values = {role: field_of(row, name) for role, name in fields.names.items()}
    for role in (*REQUIRED, "label", "chosen"):
        if values.get(role) is ABSENT:
            raise BadRow(
                f"has no field `{fields.names[role]}`",
                f"its fields are {listed(row)}. Add it, or mend `columns`",
            )
    return {role: item for role, item in values.items() if item is not ABSENT}


def to_conversation(values: dict[str, Any], names: dict[str, str], seen: Seen) -> Record:
    turns = _with_reasoning(_turns(values, names, seen), values, names)
    system = plain_text(values.get("system"), names.get("system", ""))
    return conversation(turns, system, values.get("tools"), seen.unused)


def apply_row_flags(row: dict[str, Any], fields: Fields, values: dict[str, Any], seen: Seen) -> None:
    # Where images are read, `RowImages` has taken them out of the row.
    media = [key for key in fields.media if flags.names_media(field_name(key), row[key])]
    for key in [fields.names["image"]] if values.get("image") else media:
        raise BadRow(
            f"has `{key}`, which is not text and cannot be read here",
            f"remove the row, or add `columns: {{ignore: [{key}]}}` to the source",
            {"ignore": key},
        )
    label = {fields.names["label"]: values["label"]} if "label" in values else {}
    for key, value in ({key: row[key] for key in fields.thumbs} | label).items():
        if (trained := flags.yes_or_no(value)) is False:
            raise flags.LeftOut(
                f"its `{key}` is {str(value).strip().lower()}, so it is not to be learned", key
            )
        if trained is None and (
            key in label or (value not in (None, "") and field_name(key) in flags.ROW_WEIGHTS)
        ):
            raise BadRow(
                f"its `{key}` is {str(value)[:40]!r}", "use 1 or true to train on it, 0 or false not to"
            )
        if trained is None and value not in (None, ""):
            seen.unused.add(key)


def check_ratings(row: dict[str, Any], fields: Fields) -> bool:
    """Refuses a pair whose ratings favour its rejected answer. Returns whether they are equal."""
    if not fields.ratings or any(row[key] in (None, "") for key in fields.ratings):
        return False
    chosen, rejected = fields.ratings
    ignoring = f"add `columns: {{ignore: [{chosen}, {rejected}]}}` to the source"
    try:
        margin = float(row[chosen]) - float(row[rejected])
    except (TypeError, ValueError, OverflowError):
        margin = math.nan
    if math.isnan(margin):
        raise BadRow(f"its `{chosen}` and `{rejected}` are not both numbers", f"mend them, or {ignoring}")
    if margin < 0:
        raise BadRow(f"its `{chosen}` is below its `{rejected}`", f"swap the two answers, or {ignoring}")
    return margin == 0


def _turns(values: dict[str, Any], names: dict[str, str], seen: Seen) -> Any:
    chosen = values.get("chosen") or None
    if "messages" in values:
        turns = as_structure(values["messages"], names["messages"])
        if chosen is None and values.get("completion") and awaits_a_reply(turns):
            return _followed_by(turns, values["completion"], names["completion"])
        seen.unused.update([names["completion"]] if "completion" in values else [])
        if chosen is None or not isinstance(turns, list):
            return turns
        return _followed_by(turns, chosen, names["chosen"])
    if chosen is not None and values.get("completion", chosen) != chosen:
        raise BadRow(
            f"has both `{names['completion']}` and `{names['chosen']}`",
            f"name the one to train on, as in "
            f"`columns: {{prompt: {names['prompt']}, completion: {names['chosen']}}}`",
        )
    role = "completion" if "completion" in values else "chosen"
    if "prompt" not in values:
        if not is_messages(values[role]):
            raise BadRow(
                f"has `{names[role]}` and no prompt", f"add `columns: {{text: {names[role]}}}` to the source"
            )
        return values[role]
    prompt, answer = values["prompt"], values[role]
    if is_messages(prompt) and answer:
        return _history(values.get("history")) + _followed_by(prompt, answer, names[role])
    if isinstance(context := values.get("input"), dict | list) and not is_messages(context):
        context = json.dumps(context, ensure_ascii=False, default=str) if context else ""
    question = _user_message(
        as_text(prompt, names["prompt"]), as_text(context, names.get("input", "")), names
    )
    if is_messages(answer) or (isinstance(answer, dict) and role == "chosen"):
        return _history(values.get("history")) + _followed_by([question], answer, names[role])
    if isinstance(answer, dict):
        raise BadRow(
            f"`{names[role]}` holds an object, not text",
            "give the recipe `output: {schema: FILE.json}` to train on it as JSON, or name a text field "
            f"under `columns`, as in `{names[role]}.{next(iter(answer), 'text')}`",
        )
    if not (answer := as_text(answer, names[role])).strip():
        raise EmptyReply(f"`{names[role]}` is empty", "fill it in or remove the row")
    return [*_history(values.get("history")), question, {"role": "assistant", "content": answer}]


def _followed_by(prompt: list[Any], answer: Any, name: str) -> list[Any]:
    """Appends an answer to a prompt's messages. Replies within the prompt are marked as untrained."""
    if isinstance(answer, dict):
        answer = [answer]
    elif not is_messages(answer):
        answer = [{"role": "assistant", "content": as_text(answer, name)}]
    if is_prompt_turn(answer[0]):  # It repeats the prompt, or the end of it.
        prompt = _not_repeated(prompt, answer, name)
    elif prompt and not awaits_a_reply(prompt) and _content(prompt[-1]) == _content(answer[0]):
        return prompt
    replies = [
        turn | {"weight": 0} if isinstance(turn, dict) and not is_prompt_turn(turn) else turn
        for turn in prompt
    ]
    return replies + answer


def _not_repeated(prompt: list[Any], turns: list[Any], name: str) -> list[Any]:
    """The start of a prompt that a conversation lacks: its system message, and any earlier turns."""
    system = prompt[:1] if prompt and _speaker(prompt[0]) in _PROMPT_ROLES[:2] else []
    if _speaker(turns[0]) in _PROMPT_ROLES[:2]:
        if system and _said(system[0]) != _said(turns[0]):
            raise BadRow(f"its prompt and `{name}` have different system messages", "keep one")
        return []
    asked, said = [*map(_said, prompt)], [*map(_said, turns[: len(prompt)])]
    repeats = (at for at in range(len(system), len(prompt)) if asked[at:] == said[: len(prompt) - at])
    return prompt[: next(repeats, len(system))]


def _said(turn: Any) -> Any:
    return content.strip() if isinstance(content := _content(turn), str) else content


_PROMPT_ROLES = ("system", "developer", "user", "human", "tool", "observation", "function")


def _speaker(turn: Any) -> str:
    fields = {field_name(key): value for key, value in turn.items()} if isinstance(turn, dict) else {}
    return str(fields.get("role") or fields.get("from")).strip().lower()


def _content(turn: Any) -> Any:
    return turn.get("content") or turn.get("value") or turn if isinstance(turn, dict) else turn


def ends_with(turns: list[Any], answer: Any) -> bool:
    return _content(turns[-1]) == _content(answer[-1] if is_messages(answer) else answer)


def is_prompt_turn(turn: Any) -> bool:
    return _speaker(turn) in _PROMPT_ROLES


def awaits_a_reply(turns: Any) -> bool:
    return is_messages(turns) and is_prompt_turn(turns[-1])


def is_messages(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and _speaker(value[0]) != "none"


def _with_reasoning(turns: Any, values: dict[str, Any], names: dict[str, str]) -> Any:
    """Attaches a row's reasoning field to its last reply."""
    reasoning = values.get("reasoning")
    if reasoning in (None, "") or isinstance(reasoning, bool) or not is_messages(turns):
        return turns
    if awaits_a_reply(turns) or not isinstance(turns[-1], dict):
        raise BadRow(f"has `{names['reasoning']}` and no reply after it", "write one or remove the row")
    return [*turns[:-1], turns[-1] | {"chain_of_thought": as_text(reasoning, names["reasoning"])}]


def _history(history: Any) -> list[Message]:
    pairs = as_structure(history, "history") or []
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise BadRow("`history` is not a list of [prompt, answer] pairs", "mend it")
    roles = ("user", "assistant")
    return [{"role": role, "content": text} for pair in pairs for role, text in zip(roles, pair, strict=True)]


def _user_message(prompt: str, context: str, names: dict[str, str]) -> Message:
    if not (prompt + context).strip():
        raise BadRow(f"`{names['prompt']}` is empty", "fill it in or remove the row")
    if prompt.strip() and context.strip():
        # The Alpaca templates lay these two out under separate headings.
        return {"role": "user", "content": f"{prompt}\n\n{context}", "instruction": prompt, "input": context}
    return {"role": "user", "content": prompt if prompt.strip() else context}
