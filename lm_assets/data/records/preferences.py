"""Turns a row into a pair of answers to one prompt, or into one answer with a thumb up or down."""

import os
import re
from contextlib import suppress
from typing import Any

from lm_assets.data.limits import BadRow
from lm_assets.data.records import flags, shapes
from lm_assets.data.records.conversations import EmptyReply
from lm_assets.data.records.fields import ABSENT, Fields, field_name, field_of, fields_of, listed
from lm_assets.data.records.record import Message, Record, as_structure
from lm_assets.data.records.shapes import Seen
from lm_assets.recipe.schema import Columns

_REJECTED = (
    *("rejected", "rejected_response", "response_rejected", "rejected_answer", "rejected_messages"),
    "non_preferred_output",
)
_LABELS = {
    **dict.fromkeys(("good", "positive", "like", "chosen", "+1"), True),
    **dict.fromkeys(("bad", "negative", "dislike", "rejected", "-1.0"), False),
}
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|User|Assistant|System): ?")
_EMPTY = "has an empty answer, which teaches nothing"


def to_preferences(thumbs: bool, value: Any, columns: Columns | None, seen: Seen) -> list[Record]:
    if shapes.is_blank(value):
        return []
    if not isinstance(value, dict):
        raise BadRow(_lacks("is not a record with fields", thumbs))
    row = shapes.flattened(value, columns)
    fields = fields_of(tuple(row), columns)
    if "text" in fields.names:
        raise BadRow(_lacks("is a text", thumbs))
    rejected = fields.names.get("rejected") or next(
        (key for key in sorted(fields.unused) if field_name(key) in _REJECTED), None
    )
    values = shapes.role_values(row, fields)
    seen.unused |= fields.unused - {rejected}
    try:
        if rejected or _lists_two(values.get("completion")):
            shapes.apply_row_flags(row, fields, values, seen)
            if shapes.check_ratings(row, fields):
                raise flags.LeftOut("its two answers have the same rating, so neither is preferred")
            return [_pair(row, values, fields.names, rejected, seen)]
        if thumbs and (label := _label(fields)):
            return [_thumb(row, values, fields, label, seen)]
    except EmptyReply:
        raise flags.LeftOut(_EMPTY) from None
    if _label(fields):
        raise BadRow("is one answer with a label, not a pair", "set `objective.type: kto`")
    raise BadRow(_lacks(f"has only {listed(row)}", thumbs))


def _lacks(fault: str, thumbs: bool) -> str:
    wanted = "a `label`, or `chosen` and `rejected`" if thumbs else "`chosen` and `rejected`"
    return f"{fault}, and this objective needs {wanted}; add the fields, or name yours under `columns`"


def _lists_two(answers: Any) -> bool:
    """Alpaca's rows may list the better answer and then the worse."""
    return isinstance(answers, list) and [*map(type, answers)] == [str, str]


def _pair(
    row: Any, values: dict[str, Any], names: dict[str, str], rejected: str | None, seen: Seen
) -> Record:
    # A reasoning field beside two answers belongs to neither.
    seen.unused.update([names["reasoning"]] if values.pop("reasoning", None) else [])
    if not rejected:
        answers, answer_fields = values.pop("completion"), [names["completion"]] * 2
    else:
        better, name = _better(values, names, seen)
        answers, answer_fields = [better, field_of(row, rejected)], [name, rejected]
    if answers[1] is ABSENT:
        raise BadRow(f"has no field `{rejected}`", f"its fields are {listed(row)}. Add it, or mend `columns`")
    if any(map(_is_empty, answers)):
        raise EmptyReply("has an empty answer")
    answers = [*map(_as_messages, answers)]
    if "prompt" in values:
        values["prompt"] = _as_messages(values["prompt"], is_prompt=True)
    elif "messages" not in values and all(isinstance(answer, str) for answer in answers):
        values["prompt"], answers = _common_start(answers)
        names = names | {"prompt": answer_fields[0]}
    one, other = (
        shapes.to_conversation(values | {"chosen": answer}, names | {"chosen": name}, seen)
        for answer, name in zip(answers, answer_fields, strict=True)
    )
    assert one.messages and other.messages
    start = min(_last_reply(one.messages), _last_reply(other.messages))
    for at, turns in enumerate(zip(one.messages[:start], other.messages[:start], strict=True)):
        if turns[0] | {"weight": 0} != turns[1] | {"weight": 0}:
            start = at
            break
    if any(side[start]["role"] != "assistant" for side in (one.messages, other.messages)):
        raise BadRow(f"its two sides part at message {start + 1}, which is no reply", "give both one prompt")
    chosen, rejected_turns = (_trained_from(start, side) for side in (one.messages, other.messages))
    return Record(messages=chosen, tools=one.tools, chosen=chosen, rejected=rejected_turns)


def _better(values: dict[str, Any], names: dict[str, str], seen: Seen) -> tuple[Any, str]:
    """Removes the chosen answer from `values`, leaving the prompt. Returns it and its field's name."""
    role = next((role for role in ("chosen", "completion") if role in values), "messages")
    if role == "chosen" and values.pop("completion", None) is not None:
        seen.unused.add(names["completion"])
    better = ABSENT if role == "messages" else values.pop(role)
    turns = as_structure(values["messages"], names["messages"]) if "messages" in values else None
    replied = shapes.is_messages(turns) and not shapes.awaits_a_reply(turns)
    if turns and replied and (better is ABSENT or shapes.ends_with(turns, better)):
        values["messages"], better = turns[:-1], turns[-1] if better is ABSENT else better
    if better is ABSENT:
        raise BadRow("has a rejected answer and no better one", "add `chosen`, or name it under `columns`")
    return better, names[role]


def _label(fields: Fields) -> str | None:
    labels = (key for key in fields.thumbs if field_name(key) not in flags.WEIGHTS)
    return fields.names.get("label") or next(labels, None)


def _thumb(row: Any, values: dict[str, Any], fields: Fields, label: str, seen: Seen) -> Record:
    written = values.pop("label") if "label" in values else row[label]
    if (good := _LABELS.get(str(written).strip().lower(), flags.yes_or_no(written))) is None:
        raise BadRow(
            f"its `{label}` is {str(written)[:40]!r}", "use 1 or true for a good answer, 0 or false for a bad"
        )
    shapes.apply_row_flags(row | {label: None}, fields, values, seen)
    if "prompt" in values:
        if _is_empty(values.get("completion") or values.get("chosen")):
            raise EmptyReply("has an empty answer")
        values["prompt"] = _as_messages(values["prompt"], is_prompt=True)
    record = shapes.to_conversation(values, fields.names, seen)
    assert record.messages
    answer, start = values.get("completion"), _last_reply(record.messages)
    if "prompt" in values and isinstance(answer, list) and not shapes.is_prompt_turn(answer[0]):
        start = min(start, len(record.messages) - len(answer))
    turns = _trained_from(start, record.messages)
    return Record(None, turns, record.tools, chosen=turns if good else None, rejected=None if good else turns)


def _is_empty(answer: Any) -> bool:
    return answer in (None, [], {}) or (isinstance(answer, str) and not answer.strip())


def _as_messages(value: Any, is_prompt: bool = False) -> Any:
    """Parses text that holds messages, as JSON or as a transcript. Any other value is returned as it is."""
    if not isinstance(value, str):
        return value
    if value.lstrip().startswith("["):
        with suppress(BadRow):
            return turns if shapes.is_messages(turns := as_structure(value, "")) else value
    before, *parts = _SPEAKER.split(value)
    if before or "Assistant" not in parts[::2] or parts[0] == "Assistant":
        return value
    turns = [{"role": role, "content": text} for role, text in zip(parts[::2], parts[1::2], strict=True)]
    if not is_prompt:
        return turns
    return turns[:-1] if parts[-2] == "Assistant" and not parts[-1].strip() else value


def _common_start(texts: list[str]) -> tuple[str, list[str]]:
    """Splits two texts after the last word that they share. Returns that prefix, and the rest of each."""
    common = os.path.commonprefix(texts)  # noqa: RUF071  These are no paths.
    cut = len(common) - len(re.split(r"\s", common)[-1])
    if not common[:cut].strip():
        raise BadRow("has no prompt, and its two answers have no common start", "add a `prompt`")
    return common[:cut].rstrip(), [text[cut:] for text in texts]


def _last_reply(messages: list[Message]) -> int:
    return max(at for at, message in enumerate(messages) if message["role"] == "assistant")


def _trained_from(start: int, messages: list[Message]) -> list[Message]:
    """Marks the replies before `start` as untrained, since they belong to the prompt."""
    context = [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in messages[:start]]
    return context + messages[start:]
