"""Works out which of a row's fields hold what, or takes that from the recipe's `columns`."""

import re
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
_RATED = "(?:avg_|average_|overall_)?(?:rating|score|reward)"
_RATING = re.compile(f"(chosen|rejected)_{_RATED}|{_RATED}_(chosen|rejected)")
REFERENCES = ("solution", "ground_truth", "reference", "target", "expected")
ANSWER_FIELDS = frozenset({*_COMPLETIONS, *REFERENCES, *_CHOSEN, "rejected"})
REQUIRED = ("text", "messages", "prompt", "completion")
ABSENT = object()


class UnknownShape(BadRow):
    """A row with no known set of fields. The file's other rows may show which field it lacks."""

    def __init__(self, cause: str, fix: str, columns: dict[str, str], keys: tuple[str, ...]) -> None:
        super().__init__(cause, fix, columns)
        self.keys = keys


@dataclass(frozen=True)
class Fields:
    names: dict[str, str]
    """The name of the field that plays each role. The roles are those of `Columns`, and `chosen`."""
    thumbs: tuple[str, ...]
    media: tuple[str, ...]
    unused: frozenset[str]
    ratings: tuple[str, str] | None
    """The fields that rate a pair's chosen and rejected answers."""


@lru_cache(maxsize=4096)
def field_name(written: Any) -> str:
    return "_".join(str(written).strip("\ufeff").lower().replace("-", " ").split())


def known_fields(columns: Columns | None) -> set[str]:
    if columns and columns.gives_shape:
        names = [field_name(name) for name in columns.roles.values()]
        return {*names, *(name.partition(".")[0] for name in names)}
    return {*_MESSAGES[:3], *_PROMPTS, *_COMPLETIONS, *_CHOSEN, *_INPUTS, *_SYSTEMS, *_TEXTS}


@lru_cache(maxsize=256)
def fields_of(keys: tuple[str, ...], columns: Columns | None) -> Fields:
    columns = columns or Columns()
    ignored = set(map(field_name, columns.ignore))
    present = {field_name(key): key for key in keys if field_name(key) not in ignored}
    names = (_given if columns.gives_shape else _recognised)(present, columns) | columns.roles
    used = {field_name(part) for name in names.values() for part in (name, name.partition(".")[0])}
    free = {name: key for name, key in present.items() if name not in used}
    candidates = {} if "text" in names else free
    thumbs = [candidates[name] for name in (*flags.THUMBS, *flags.ROW_WEIGHTS) if name in candidates]
    media = [key for name, key in candidates.items() if flags.may_name_media(name)]
    ratings = {side: key for name, key in candidates.items() if (side := _rated_side(name))}
    ratings = ratings if len(ratings) == 2 else {}
    steering = {*thumbs, *ratings.values(), *(key for key in media if field_name(key) in flags.MEDIA)}
    unused = frozenset(str(key) for key in free.values() if key not in steering)
    rated = (ratings["chosen"], ratings["rejected"]) if ratings else None
    return Fields(names, tuple(thumbs), tuple(media), unused, rated)


def _rated_side(name: str) -> str | None:
    match = _RATING.fullmatch(name)
    return match and (match[1] or match[2])


def _first(present: dict[str, str], **roles: tuple[str, ...]) -> dict[str, str]:
    """For each role, the first of its usual names that the row has."""
    matches = {role: [present[name] for name in names if name in present] for role, names in roles.items()}
    return {role: keys[0] for role, keys in matches.items() if keys}


def _given(present: dict[str, str], columns: Columns) -> dict[str, str]:
    """The roles still recognised by name when `columns` names the messages: their tools and chosen answer."""
    taken = {field_name(name) for name in columns.roles.values()}
    rest = {name: key for name, key in present.items() if name not in taken}
    return _first(rest, tools=_TOOLS, chosen=_CHOSEN) if columns.messages else {}


def _recognised(present: dict[str, str], columns: Columns) -> dict[str, str]:
    sides = {role: name for role, name in columns.roles.items() if role in ("chosen", "rejected")}
    present = {name: key for name, key in present.items() if name not in map(field_name, sides.values())}
    shared = _first(present, system=_SYSTEMS, tools=_TOOLS, chosen=_CHOSEN, reasoning=flags.REASONING) | sides
    if roles := _first(present, messages=_MESSAGES):
        return shared | roles | _first(present, completion=_COMPLETIONS)
    roles = _first(present, prompt=_PROMPTS, completion=_COMPLETIONS)
    if "prompt" in roles and ("completion" in roles or "chosen" in shared):
        inputs = tuple(name for name in _INPUTS if present.get(name) != roles["prompt"])
        return shared | roles | _first(present, input=inputs, history=("history",))
    if text := _first(present, text=_TEXTS):
        return text
    if "chosen" in shared:
        return shared
    keys = tuple(present.values())
    others = [key for key in keys if key not in roles.values()] + ["..."] * 2
    prompt = roles.get("prompt") or others.pop(0)
    completion = roles.get("completion") or others[0]
    raise UnknownShape(
        f"its fields ({listed(keys)}) are not a known shape",
        f"add to the source `columns: {{prompt: {prompt}, completion: {completion}}}` "
        f"or `columns: {{text: {(*keys, '...')[0]}}}`, naming the right ones",
        {"prompt": prompt, "completion": completion},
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
