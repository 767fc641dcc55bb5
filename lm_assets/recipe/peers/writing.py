"""Writes a conversion as a recipe with comments, and as a report."""

import json
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lm_assets.recipe.overrides import as_sections
from lm_assets.recipe.peer_keys import Support
from lm_assets.recipe.peers.conversion import Conversion, Note
from lm_assets.recipe.schema import Recipe

_YAML_WORDS = ("true", "false", "null", "yes", "no", "on", "off", "y", "n")


def recipe_text(out: Conversion, file: Path) -> str:
    tree = as_sections(out.values)
    lines = [f"# Converted from the {out.peer} config {_visible(file.name)}."]
    lines += _lines(out, {key: tree[key] for key in Recipe.keys() if key in tree}, "")  # noqa: SIM118
    return "\n".join([*lines, "", *(f"# {line}".rstrip() for line in report(out)), ""])


def report(out: Conversion) -> list[str]:
    """The lines of the conversion's report. They name keys and never values, which may be secrets."""
    lines = listed(out.notes)
    checks = [f"{path} does not exist." for path in dict.fromkeys(out.missing)]
    checks.append(
        f"`train.batch_size` is {out.values['train.batch_size']} rows over all devices. If {out.peer} ran on "
        "more GPUs than its config says, multiply it to match."
    )
    return [*lines, "To check:", *(line for check in checks for line in _wrapped(check))]


def listed(notes: list[Note]) -> list[str]:
    lines = []
    for support in Support:
        keys: dict[str, list[str]] = {}
        for note in dict.fromkeys(notes):
            if note.support == support:
                keys.setdefault(note.reason, []).append(note.key)
        lines += [f"{support.value}:"] if keys else []
        lines += [line for reason in keys for line in _wrapped(f"{', '.join(keys[reason])}: {reason}.")]
    return lines


def _wrapped(text: str) -> list[str]:
    return textwrap.wrap(
        _visible(text),
        106,
        initial_indent="  - ",
        subsequent_indent="    ",
        break_long_words=False,
        break_on_hyphens=False,
    )


def _lines(out: Conversion, section: dict[str, Any], at: str) -> Iterator[str]:
    indent = "  " * at.count(".")
    for key, value in section.items():
        if at + key not in out.values:
            yield f"{indent}{key}:"
            yield from _lines(out, value, f"{at}{key}.")
            continue
        comment = _visible(", ".join(dict.fromkeys(out.origins[at + key]))) or f"as in {out.peer}"
        if isinstance(value, list) and value and isinstance(value[0], dict):
            yield f"{indent}{key}:  # {comment}"
            yield from (f"{indent}  - {_flow(item)}" for item in value)
        else:
            yield f"{indent}{key}: {_flow(value)}  # {comment}"


def _flow(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_flow(key)}: {_flow(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_flow, value)) + "]"
    if (
        isinstance(value, str)
        and re.fullmatch(r"[A-Za-z/][\w./-]*", value)
        and value.lower() not in _YAML_WORDS
    ):
        return value
    return _visible(json.dumps(value, ensure_ascii=False, default=str))


def _visible(text: str) -> str:
    """Escapes unprintable characters, among them YAML's other line breaks, in a way that YAML reads back."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
