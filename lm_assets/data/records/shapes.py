"""Recognises what a record's fields hold, or takes it from the recipe's `columns`."""

from functools import lru_cache
from typing import Any

from lm_assets.data.limits import BadRow
from lm_assets.data.records.conversations import conversation
from lm_assets.data.records.record import Message, Record, as_structure, as_text
from lm_assets.recipe.schema import Columns

_MESSAGES = ("messages", "conversations", "conversation")
_PROMPTS = ("instruction", "prompt", "question", "query", "problem", "input")
_COMPLETIONS = ("output", "completion", "answer", "response", "solution")
_INPUTS = ("input", "context")
_SYSTEMS = ("system", "system_prompt")
_TEXTS = ("text", "content")
ABSENT = object()


@lru_cache(maxsize=4096)
def field_name(written: Any) -> str:
    return "_".join(str(written).strip("\ufeff").lower().replace("-", " ").split())


def known_fields(columns: Columns | None) -> set[str]:
    if columns:
        named = [field_name(name) for name in vars(columns).values() if name]
        return {*named, *(name.partition(".")[0] for name in named)}
    return {*_MESSAGES, *_PROMPTS, *_COMPLETIONS, *_INPUTS, *_SYSTEMS, *_TEXTS}


def to_records(value: Any, columns: Columns | None = None) -> list[Record]:
    """The records in one row: none if it is empty, and several only for Self-Instruct's `instances`."""
    if not columns and isinstance(value, dict) and len(value) == 1 and isinstance(value.get("text"), str):
        value = value["text"]  # The usual row of a large corpus, spared the search for its shape.
    if isinstance(value, str) and not columns:
        return [Record(text=value)] if value.strip() else []
    if isinstance(value, list) and value:
        return [conversation(value)]
    if value is None or value in ({}, []):
        return []
    if not isinstance(value, dict):
        raise BadRow("is a bare value, not a record with fields; remove it")
    if all(item is None or (isinstance(item, str) and not item.strip()) for item in value.values()):
        return []
    instances = value.get("instances")
    if not columns and "instruction" in value and instances and isinstance(instances, list):
        rest = {key: item for key, item in value.items() if key != "instances"}
        return [r for item in instances for r in to_records(rest | (item if isinstance(item, dict) else {}))]

    named = vars(columns or _recognise(tuple(value)))
    fields = {role: field_of(value, name) for role, name in named.items() if name}
    for role in ("text", "messages", "prompt", "completion"):
        if fields.get(role) is ABSENT:
            raise BadRow(f"has no field `{named[role]}`; its fields are {_listed(value)}. Mend `columns`")
    fields = {role: item for role, item in fields.items() if item is not ABSENT}
    texts = {role: as_text(fields.get(role), named[role]) for role in ("text", "system", "input")}
    if "text" in fields:
        return to_records(texts["text"])
    if "messages" in fields:
        return [conversation(fields["messages"], texts["system"], fields.get("tools"))]
    turns = _history(fields.get("history")) + _exchange(fields, named, texts["input"])
    return [conversation(turns, texts["system"], fields.get("tools"))]


@lru_cache(maxsize=256)
def _recognise(keys: tuple[str, ...]) -> Columns:
    present = {field_name(key): key for key in keys}

    def first(*names: str) -> str | None:
        return next((present[name] for name in names if name in present), None)

    system, tools = first(*_SYSTEMS), first("tools", "functions")
    if messages := first(*_MESSAGES):
        return Columns(messages=messages, system=system, tools=tools)
    prompt, completion = first(*_PROMPTS), first(*_COMPLETIONS)
    if prompt and completion:
        context = first(*(name for name in _INPUTS if present.get(name) != prompt))
        return Columns(None, prompt, context, completion, system, first("history"), None, tools)
    if text := first(*_TEXTS):
        return Columns(text=text)
    others = [key for key in keys if key not in (prompt, completion)] + ["..."] * 2
    prompt = prompt or others.pop(0)
    raise BadRow(
        f"its fields ({_listed(keys)}) are not a known shape; add to the source "
        f"`columns: {{prompt: {prompt}, completion: {completion or others[0]}}}` "
        f"or `columns: {{text: {keys[0]}}}`, naming the right ones"
    )


def _listed(keys: Any) -> str:
    return ", ".join(str(key)[:40] for key in list(keys)[:30])


def field_of(value: Any, name: str) -> Any:
    if isinstance(value, dict):
        if name in value:
            return value[name]
        for key in value:
            if field_name(key) == field_name(name):
                return value[key]
    elif isinstance(value, list) and name.isdecimal() and int(name) < len(value):
        return value[int(name)]
    head, dot, tail = name.partition(".")
    if not dot or (inner := field_of(value, head)) is ABSENT:
        return ABSENT
    return field_of(as_structure(inner, head), tail)


def _history(history: Any) -> list[Message]:
    pairs = as_structure(history, "history") or []
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise BadRow("`history` is not a list of [prompt, answer] pairs; mend it")
    roles = ("user", "assistant")
    return [{"role": role, "content": text} for pair in pairs for role, text in zip(roles, pair, strict=True)]


def _exchange(fields: dict[str, Any], named: dict[str, str], context: str) -> list[Message]:
    prompt, completion = fields["prompt"], fields["completion"]
    if all(isinstance(part, list) and part and isinstance(part[0], dict) for part in (prompt, completion)):
        return [turn | {"weight": 0} if isinstance(turn, dict) else turn for turn in prompt] + completion
    prompt, completion = as_text(prompt, named["prompt"]), as_text(completion, named["completion"])
    for role, text in (("prompt", prompt + context), ("completion", completion)):
        if not text.strip():
            raise BadRow(f"`{named[role]}` is empty; fill it in or remove the row")
    request = {"role": "user", "content": prompt if prompt.strip() else context}
    if prompt.strip() and context.strip():
        # The Alpaca templates lay these two out under headings of their own.
        request |= {"content": f"{prompt}\n\n{context}", "instruction": prompt, "input": context}
    return [request, {"role": "assistant", "content": completion}]
