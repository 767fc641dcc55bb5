"""Reads a recipe's keys and values as people type them, and says what a misspelt one should be."""

import datetime
import difflib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from lm_assets.recipe import peer_keys
from lm_assets.recipe.schema import Halving, Recipe, Section, Source


class KeyFault(Exception):
    """One or more keys that cannot be read. The message has a line for each."""

    def __init__(self, key: str, problem: str, *more: tuple[str, str]) -> None:
        self.faults = [(key, problem), *more]
        super().__init__("\n".join(f"{key}: {problem}" if key else problem for key, problem in self.faults))


def each(readers: Iterable[Callable[[], Any]]) -> list[Any]:
    """Calls every reader before raising, so that one message names every fault."""
    results, faults = [], []
    for read in readers:
        try:
            results.append(read())
        except KeyFault as fault:
            faults += fault.faults
    if faults:
        raise KeyFault(*faults[0], *faults[1:])
    return results


def nearest(word: str, choices: Iterable[str]) -> str:
    return difflib.get_close_matches(word, list(choices), n=1, cutoff=0)[0]


def tidy(section: type[Section], values: Any, at: str = "") -> dict[str, Any]:
    """One file's section in canonical spelling. Raises KeyFault on a key or choice that does not exist."""
    if section is Source and isinstance(values, str):
        values = {"path": values}
    if not isinstance(values, dict):
        example = section.keys()[0]
        raise KeyFault(at, f"expected keys and values, such as `{example}: ...`, not {values!r}")
    hints, tidied = get_type_hints(section), {}

    def read(written: Any, value: Any) -> None:
        key = str(written).strip().lower().replace("-", "_")
        path = f"{at}.{key}" if at else key
        if key not in section.keys():  # noqa: SIM118
            raise KeyFault(path, f"unknown key; {_advice(section, key, at)}")
        if key in tidied:
            raise KeyFault(path, "is given twice; keep one")
        tidied[key] = _value(hints[key], value, path)

    each(partial(read, *item) for item in values.items())
    return tidied


def _advice(section: type[Section], key: str, at: str) -> str:
    if ours := peer_keys.equivalent(key, section is Source):
        return f"here that is {ours}."
    reason = peer_keys.without_equivalent(key)
    elsewhere = [path for path in _paths(Recipe) if path.rpartition(".")[2] == key]
    near = difflib.get_close_matches(key, section.keys(), cutoff=0.9 if reason or elsewhere else 0.6)
    if near:
        return f"did you mean `{f'{at}.{near[0]}'.lstrip('.')}`?"
    if reason:
        return f"remove it. {reason[0].value}: {reason[1]}."
    if elsewhere:
        return f"did you mean `{min(elsewhere, key=lambda path: path.count('.'))}`?"
    return f"the keys here are {', '.join(section.keys())}."


def _paths(section: type[Section]) -> Iterator[str]:
    for key in section.keys():  # noqa: SIM118
        yield key
        if inner := section.subsection(key):
            yield from (f"{key}.{path}" for path in _paths(inner))


def _value(hint: Any, value: Any, path: str) -> Any:
    options = get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)
    choices = [choice for option in options if get_origin(option) is Literal for choice in get_args(option)]
    section = next((o for o in options if isinstance(o, type) and issubclass(o, Section)), None)
    sequence = next((option for option in options if get_origin(option) is tuple), None)
    numeric = int in options or float in options

    if value is None:
        # `train:` with nothing under it is an empty section.
        return {} if section and type(None) not in options else "none" if "none" in choices else None
    if section is Halving and isinstance(value, bool):
        return {} if value else None
    if section:
        return tidy(section, value, path)
    if isinstance(value, bool) and bool not in options:
        raise KeyFault(path, f"expected {'a number' if numeric else 'a name'}, not {str(value).lower()}")
    if numeric and isinstance(value, str) and (number := _number(value, int in options)) is not None:
        return number
    if sequence and isinstance(value, str) and value.strip().lower() in choices:
        return value.strip().lower()
    if sequence and not (numeric and isinstance(value, int | float)):
        items = value if isinstance(value, list) else [value]
        return each(partial(_value, get_args(sequence)[0], x, f"{path}.{i}") for i, x in enumerate(items))
    if choices and isinstance(value, str):
        if str in options and ":" in value:  # The user's function, as `file.py:function`.
            return value.strip()
        choice, names = value.strip().lower(), [str(choice) for choice in choices]
        if choice not in names:
            others = ", or `file.py:function`" if str in options else ", or a number" if numeric else ""
            raise KeyFault(
                path,
                f"`{value}` is not a choice; did you mean `{nearest(choice, names)}`? "
                f"The choices are {', '.join(names)}{others}",
            )
        return choices[names.index(choice)]
    if str in options and type(value) in (int, datetime.date):
        return str(value)
    return value


def _number(text: str, counts: bool) -> float | None:
    text = text.strip()
    try:
        number = float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        return None
    if counts and text.endswith("%") and number >= 1:
        return None  # It would be taken for a count.
    return int(text) if text.isdecimal() else number
