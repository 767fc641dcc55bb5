"""Works out which of a row's fields hold what, or takes that from the recipe's `columns`."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from lm_assets.data.limits import BadRow
from lm_assets.data.records import flags
from lm_assets.data.records.record import as_structure
from lm_assets.recipe.schema import Columns

_MESSAGES = ("messages", "conversations", "conversation", "contents")
_PROMPTS = ("instruction", "prompt", "question", "query", "problem", "input")
_COMPLETIONS = ("output", "completion", "answer", "response", "solution")
_CHOSEN = (
    "chosen",
    "chosen_response",
    "response_chosen",
    "chosen_answer",
    "chosen_messages",
    "preferred_output",
)
_INPUTS = ("input", "context")
_SYSTEMS = ("system", "system_prompt", "systeminstruction", "system_instruction")
_TOOLS = ("tools", "functions", "toolconfig")
_TEXTS = ("text", "content")
REQUIRED = ("text", "messages", "prompt", "completion")
ABSENT = object()


class UnknownShape(BadRow):
    """Its neighbours may show that it only lacks a field."""

    def __init__(self, message: str, keys: tuple[str, ...]) -> None:
        super().__init__(message)
        self.keys = keys


@dataclass(frozen=True)
class Fields:
    named: dict[str, str]
    """The field that plays each role: those of `Columns`, and `chosen`."""
    thumbs: tuple[str, ...]
    media: tuple[str, ...]
    unused: frozenset[str]


@lru_cache(maxsize=4096)
def field_name(written: Any) -> str:
    return "_".join(str(written).strip("\ufeff").lower().replace("-", " ").split())


def known_fields(columns: Columns | None) -> set[str]:
    if columns and columns.gives_shape:
        named = [field_name(name) for name in columns.roles.values()]
        return {*named, *(name.partition(".")[0] for name in named)}
    return {*_MESSAGES[:3], *_PROMPTS, *_COMPLETIONS, *_CHOSEN, *_INPUTS, *_SYSTEMS, *_TEXTS}


@lru_cache(maxsize=256)
def fields_of(keys: tuple[str, ...], columns: Columns | None) -> Fields:
    columns = columns or Columns()
    ignored = set(map(field_name, columns.ignore))
    present = {field_name(key): key for key in keys if field_name(key) not in ignored}
    named = (_given if columns.gives_shape else _recognised)(present, columns) | columns.roles
    used = {field_name(part) for name in named.values() for part in (name, name.partition(".")[0])}
    free = {name: key for name, key in present.items() if name not in used}
    steering = {} if "text" in named else free
    thumbs = [steering[name] for name in (*flags.THUMBS, *flags.ROW_WEIGHTS) if name in steering]
    media = [steering[name] for name in flags.MEDIA if name in steering]
    unused = frozenset(str(key) for key in free.values() if key not in (*thumbs, *media))
    return Fields(named, tuple(thumbs), tuple(media), unused)


def _first(present: dict[str, str], **roles: tuple[str, ...]) -> dict[str, str]:
    found = {
        role: next((present[name] for name in names if name in present), None)
        for role, names in roles.items()
    }
    return {role: key for role, key in found.items() if key is not None}


def _given(present: dict[str, str], columns: Columns) -> dict[str, str]:
    """Named messages are not whole without their tools, nor without the answer of a pair."""
    taken = {field_name(name) for name in columns.roles.values()}
    rest = {name: key for name, key in present.items() if name not in taken}
    return _first(rest, tools=_TOOLS, chosen=_CHOSEN) if columns.messages else {}


def _recognised(present: dict[str, str], columns: Columns) -> dict[str, str]:
    sides = {role: name for role, name in columns.roles.items() if role in ("chosen", "rejected")}
    present = {name: key for name, key in present.items() if name not in map(field_name, sides.values())}
    shared = _first(present, system=_SYSTEMS, tools=_TOOLS, chosen=_CHOSEN, reasoning=flags.REASONING) | sides
    if found := _first(present, messages=_MESSAGES):
        return shared | found | _first(present, completion=_COMPLETIONS)
    found = _first(present, prompt=_PROMPTS, completion=_COMPLETIONS)
    if "prompt" in found and ("completion" in found or "chosen" in shared):
        inputs = tuple(name for name in _INPUTS if present.get(name) != found["prompt"])
        return shared | found | _first(present, input=inputs, history=("history",))
    if text := _first(present, text=_TEXTS):
        return text
    if "chosen" in shared:
        return shared
    keys = tuple(present.values())
    others = [key for key in keys if key not in found.values()] + ["..."] * 2
    prompt = found.get("prompt") or others.pop(0)
    raise UnknownShape(
        f"its fields ({listed(keys)}) are not a known shape; add to the source "
        f"`columns: {{prompt: {prompt}, completion: {found.get('completion') or others[0]}}}` "
        f"or `columns: {{text: {(*keys, '...')[0]}}}`, naming the right ones",
        keys,
    )


def listed(keys: Any) -> str:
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
