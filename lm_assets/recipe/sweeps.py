"""Turns a recipe's `sweep` into variants, each with a name and the settings that it overrides."""

import math
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import reduce
from itertools import product
from operator import getitem
from typing import Any

from lm_assets.recipe.schema import Recipe
from lm_assets.recipe.spelling import KeyFault, tidy
from lm_assets.recipe.urls import is_secret_name, secrets_of, without_secrets

MAX_VARIANTS = 256
WINNER = "-winner"
"""After a sweep's name, it stands for the variant that wins."""
_LABEL_LENGTH = 24
_SHORT = {"learning_rate": "lr", "batch_size": "batch", "max_length": "length"}


def axes(sweep: Any, at: str = "") -> Iterator[tuple[str, list[Any]]]:
    """Each dotted key, with its values in canonical spelling. Keys may also be nested."""
    if not isinstance(sweep, dict) or not sweep:
        raise KeyFault(
            f"sweep.{at}".rstrip("."), "expected keys with lists of values, such as `train.seed: [0, 1]`"
        )
    for written, values in sweep.items():
        key = at + str(written).strip().lower().replace("-", "_")
        if key.partition(".")[0] in ("sweep", "halving", "extends", "version"):
            raise KeyFault(f"sweep.{key}", "cannot be swept; write a recipe for each value")
        if isinstance(values, dict):
            yield from axes(values, f"{key}.")
        elif isinstance(values, list) and values:
            yield key, [_tidied(key, value) for value in values]
        else:
            raise KeyFault(f"sweep.{key}", f"expected a list of values in brackets, not {values!r}")


def variants(name: str, sweep: dict[str, list[Any]]) -> dict[str, list[dict[str, Any]]]:
    """A name comes from the variant's values, so a longer list renames nothing."""
    count = math.prod(map(len, sweep.values()))
    if count > MAX_VARIANTS:
        raise KeyFault("sweep", f"has {count:,} variants, and the limit is {MAX_VARIANTS}; list fewer values")
    choices = []
    for key, values in sweep.items():
        if len({_label(key, value) for value in values}) < len(values):
            raise KeyFault(f"sweep.{key}", "lists a value twice; keep one")
        labelled, seen = {}, Counter[str]()
        for value in values:
            seen[label := _label(key, _public(key, value))] += 1
            # Values that differ only in a secret are numbered.
            labelled[label if seen[label] == 1 else f"{label}_{seen[label]}"] = nested(key, value)
        choices.append(labelled.items())
    return {
        "-".join([name, *(label for label, _ in chosen)]): [values for _, values in chosen]
        for chosen in (product(*choices) if sweep else ())
    }


def varied_keys(sweep: dict[str, list[Any]], scope: Iterable[str]) -> list[str]:
    """The dotted keys in which variants differ, among those of `scope` and the keys inside them."""
    within, varied = tuple(f"{key}." for key in scope), []
    for swept, values in sweep.items():
        first, *others = choices = [dict(_leaves(swept, value)) for value in values]
        for key in dict.fromkeys(key for choice in choices for key in choice):
            if f"{key}.".startswith(within) and any(c.get(key, ...) != first.get(key, ...) for c in others):
                varied.append(key)
    return varied


def _leaves(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    if not isinstance(value, dict):
        yield key, value
        return
    for inner, item in value.items():
        yield from _leaves(f"{key}.{inner}", item)


def nested(key: str, value: Any) -> dict[str, Any]:
    for part in reversed(key.split(".")):
        value = {part: value}
    return value


def value_at(sections: dict[str, Any], key: str) -> Any:
    return reduce(getitem, key.split("."), sections)


def _tidied(key: str, value: Any) -> Any:
    try:
        return value_at(tidy(Recipe, nested(key, value)), key)
    except KeyFault as fault:
        raise KeyFault("sweep", str(fault)) from None
    except TypeError:
        raise KeyFault(f"sweep.{key}", "lies within a list; sweep over whole lists instead") from None


def _public(key: str, value: Any, of_server: bool = False) -> Any:
    """A value without the secrets that a URL or a server's other keys may hold, since it becomes a name."""
    if isinstance(value, list):
        return [_public(key, item, of_server) for item in value]
    if isinstance(value, dict):
        of_server |= "url" in value
        return {inner: _public(str(inner), item, of_server) for inner, item in value.items()}
    if not isinstance(value, str):
        return value
    if key.rpartition(".")[2] == "url" or re.fullmatch(r"\w+://\S+", value):
        return without_secrets(value) if secrets_of(value) else value
    return "" if of_server and is_secret_name(key) else value


def _label(key: str, value: Any) -> str:
    spelt = _spelt(key.rpartition(".")[2], value)
    label = "_".join(re.findall(r"[A-Za-z0-9]+(?:[.-][A-Za-z0-9]+)*", spelt))
    if label == spelt and 0 < len(label) <= _LABEL_LENGTH:
        return label
    return f"{label[-_LABEL_LENGTH:].lstrip('._-')}_{zlib.crc32(spelt.encode(errors='replace')):08x}"


def _spelt(key: str, value: Any) -> str:
    if isinstance(value, dict):
        return "_".join(_spelt(str(inner), item) for inner, item in value.items())
    if isinstance(value, list):
        return "_".join(_spelt(key, item) for item in value)
    if isinstance(value, str):
        return value
    key = _SHORT.get(key, key)
    if value is None or isinstance(value, bool):
        return key if value else f"no_{key}"
    return f"{key}{value}"
