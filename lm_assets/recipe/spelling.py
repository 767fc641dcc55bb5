"""Reads a recipe's keys and values as people type them, and says what a misspelt one should be."""

import datetime
import math
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from lm_assets.recipe import peer_keys
from lm_assets.recipe.schema import Halving, Output, Recipe, Section, Source
from lm_assets.recipe.urls import scrubbed

_LARGEST_INTEGER = 2**63 - 1


class KeyFault(Exception):
    """One or more keys that cannot be read. The message has a line for each."""

    def __init__(self, key: str, problem: str, *more: tuple[str, str]) -> None:
        self.faults = [(scrubbed(key), scrubbed(problem)) for key, problem in [(key, problem), *more]]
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


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """The end of a message, as in "; did you mean `steps`?", or nothing if no choice is close to the word."""
    close = _closest(word, choices)
    return f"; did you mean `{close}`?" if close else ""


def _closest(word: str, choices: Iterable[str], most_slips: int = 3) -> str | None:
    """The choice that is a few slips of the keyboard away, or else the one that the word is a part of."""
    word, slips, longer = word.lower(), {}, []
    for choice in choices:
        length = max(len(word), len(choice))
        allowed = min(most_slips, sum(length >= least for least in (3, 5, 12)))
        if abs(len(word) - len(choice)) <= allowed and (count := _slips(word, choice.lower())) <= allowed:
            slips[choice] = count
        elif len(word) >= 4 and f"_{word}" in f"_{choice.lower()}":
            longer.append(choice)
    if slips:
        return min(slips, key=slips.__getitem__)
    return longer[0] if len(longer) == 1 and most_slips > 1 else None


def _slips(typed: str, meant: str) -> int:
    """The Damerau-Levenshtein distance: the letters to add, drop, replace or swap with their neighbour."""
    rows = [list(range(len(meant) + 1))]
    for i, letter in enumerate(typed, 1):
        row = [i]
        for j, other in enumerate(meant, 1):
            row.append(min(row[-1] + 1, rows[-1][j] + 1, rows[-1][j - 1] + (letter != other)))
            if i > 1 and j > 1 and (typed[i - 2], letter) == (other, meant[j - 2]):
                row[-1] = min(row[-1], rows[-2][j - 2] + 1)
        rows.append(row)
    return rows[-1][-1]


def tidy(section: type[Section], values: Any, at: str = "") -> dict[str, Any]:
    """One file's section in canonical spelling. Raises KeyFault on a key or choice that does not exist."""
    if section is Source and isinstance(values, str):
        values = {"path": values}
    if section is Output and isinstance(values, list):
        values = {"labels": values}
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
    for unseen in (letter for letter in key if not letter.isprintable()):
        name = unicodedata.name(unseen, "control character").lower()
        return f"it holds a {name} (U+{ord(unseen):04X}), so type it again."
    if ours := peer_keys.equivalent(key, section is Source):
        return f"here that is {ours}."
    reason = peer_keys.without_equivalent(key)
    elsewhere = [path for path in _paths(Recipe) if path.rpartition(".")[2] == key]
    if near := _closest(key, section.keys(), most_slips=1 if reason or elsewhere else 3):
        return f"did you mean `{f'{at}.{near}'.lstrip('.')}`?"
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
    if path.endswith("output.labels"):
        return _labels(value, path)
    if isinstance(value, bool) and bool not in options:
        raise KeyFault(path, f"expected {'a number' if numeric else 'a name'}, not {str(value).lower()}")
    if numeric and isinstance(value, str) and (number := _number(value, int in options)) is not None:
        value = number
    if numeric and isinstance(value, int) and abs(value) > _LARGEST_INTEGER:
        raise KeyFault(path, "is too large a number")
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
                f"`{value}` is not a choice{did_you_mean(choice, names) or '.'} "
                f"The choices are {', '.join(names)}{others}",
            )
        return choices[names.index(choice)]
    if str in options and type(value) in (int, datetime.date):
        return str(value)
    return value


def _labels(value: Any, path: str) -> bool | list[str]:
    """A label that YAML reads as a number, a date or a truth value is the text that the data has for it."""
    if isinstance(value, bool):
        return value
    if not isinstance(value, list) or any(isinstance(item, dict | list | None) for item in value):
        raise KeyFault(path, f"expected `true` or a list such as `[spam, ham]`, not {value!r:.60}")
    return [str(item).lower() if isinstance(item, bool) else str(item).strip() for item in value]


def _number(text: str, counts: bool) -> float | None:
    text = text.strip()
    try:
        number = float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        return None
    if counts and text.endswith("%") and number >= 1:
        return None  # It would be taken for a count.
    return int(text) if text.isdecimal() and math.isfinite(number) else number
