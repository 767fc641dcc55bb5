"""`--set KEY=VALUE`: a variant that is a recipe's file, as it is now, with a few keys overridden."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any

from lm_assets.errors import UserError
from lm_assets.recipe.files import current_keys
from lm_assets.recipe.schema import Recipe, Section
from lm_assets.recipe.spelling import KeyFault, tidy
from lm_assets.recipe.sweeps import value_at
from lm_assets.recipe.urls import scrubbed, without_secrets
from lm_assets.recipe.yaml_text import MAX_DEPTH, NOT_YAML, load_yaml

FLAG = "--set"
FORMAT_VERSION = 1
_WHOLE_LISTS = "a list is replaced whole, as in `data.sources=[a.csv, b.csv]`."


@dataclass(frozen=True)
class Overrides:
    recipe: str
    values: dict[str, Any]
    """By dotted key."""

    @property
    def public(self) -> "Overrides":
        """Without the password or key that a server's `url` may hold."""
        return Overrides(self.recipe, json.loads(json.dumps(self.values), object_hook=_without_secrets))


unsaved: dict[tuple[Path, str], Overrides] = {}
"""By project and name, what only this process knows: a plan's variant, or the secrets of a saved one."""


def overrides_path(project: Path, name: str) -> Path:
    return project / ".lm_assets" / "variants" / f"{name}.json"


def saved_overrides(project: Path) -> dict[str, Overrides]:
    variants = {}
    for path in sorted(overrides_path(project, "*").parent.glob("[!.]*.json")):
        with suppress(FileNotFoundError, ValueError, KeyError, TypeError):  # Building it again mends it.
            saved = json.loads(path.read_bytes())
            if saved["format_version"] > FORMAT_VERSION:
                raise UserError(f"{path} was written by a newer lm_assets; upgrade to read it.")
            variants[path.stem] = Overrides(saved["recipe"], saved["values"])
    return variants


def find_overrides(project: Path, name: str) -> Overrides | None:
    return unsaved.get((project, name)) or saved_overrides(project).get(name)


def parse(assignments: list[str]) -> dict[str, Any]:
    """In canonical spelling and order, so that the same settings give the same variant."""
    typed: dict[str, Any] = {}
    for assignment in assignments:
        written, _, text = assignment.partition("=")
        if not (written.strip() and text.strip()) or "://" in written:
            raise UserError(
                f"{FLAG}: `{scrubbed(assignment)}` is not KEY=VALUE, "
                "as in `train.steps=20` or `adapter=null`."
            )
        if (key := _key(written)) in typed:
            raise UserError(f"{FLAG}: {key}: is given twice; keep one.")
        typed[key] = _value(key, text.strip())
    typed = current_keys(typed, FLAG)
    try:
        tidied = tidy(Recipe, as_sections(typed))
    except KeyFault as fault:
        raise UserError(f"{FLAG}: {fault}") from None
    values = {}
    for key in sorted(typed):
        try:
            values[key] = value_at(tidied, key)
        except TypeError:
            raise UserError(f"{FLAG}: {key}: {_WHOLE_LISTS}") from None
    try:
        return json.loads(json.dumps(values, default=str))
    except TypeError:
        raise UserError(f"{FLAG}: a key within a value is not text; put it in quotes.") from None


def as_sections(values: dict[str, Any]) -> dict[str, Any]:
    sections: dict[str, Any] = {}
    for key, value in values.items():
        if inner := [other for other in values if other.startswith(f"{key}.")]:
            raise UserError(f"{FLAG}: {inner[0]}: is also given as a part of `{key}`; keep one.")
        *outer, last = key.split(".")
        reduce(lambda section, part: section.setdefault(part, {}), outer, sections)[last] = value
    return sections


def _without_secrets(values: dict[str, Any]) -> dict[str, Any]:
    for key, value in values.items():
        if isinstance(value, str) and key.rpartition(".")[2] == "url":
            values[key] = without_secrets(value)
    return values


def _key(written: str) -> str:
    """The keys within a value, such as a template's variables, are left as they are typed."""
    parts: list[str] = []
    section: type[Section] | None = Recipe
    for part in map(str.strip, written.split(".")):
        if section and re.search(r"^\d+$|\[", part):
            raise UserError(f"{FLAG}: {written}: {_WHOLE_LISTS}")
        parts.append(part := part.lower().replace("-", "_") if section else part)
        section = section.subsection(part) if section and part in section.keys() else None  # noqa: SIM118
    if len(parts) > MAX_DEPTH:
        raise UserError(f"{FLAG}: {parts[0]}: is nested more than {MAX_DEPTH} levels deep; write fewer.")
    if parts[0] in ("sweep", "halving", "extends"):
        raise UserError(f"{FLAG}: {parts[0]}: can only be written in a recipe's file.")
    return ".".join(parts)


def _value(key: str, text: str) -> Any:
    """Parses a value as YAML. Text needs no quotes, since the shell has taken them off."""
    structured = text.startswith(("[", "{", '"', "'"))
    if not structured and not re.fullmatch(r"~|[+-]?[\w.][\w.+-]*", text):
        return text
    try:
        return load_yaml(text.encode(errors="surrogateescape"))
    except KeyFault as fault:
        raise UserError(f"{FLAG}: {key}: {fault}") from None
    except NOT_YAML:
        if not structured:
            return text
        raise UserError(
            f"{FLAG}: {key}: `{scrubbed(text)}` is not valid YAML; close each bracket and quote."
        ) from None
