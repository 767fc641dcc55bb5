"""A loaded recipe as JSON, in a form that keeps its meaning when keys or defaults change."""

import json
from dataclasses import asdict
from typing import Any

from lm_assets.recipe.fingerprinting import RELEASED_DEFAULTS
from lm_assets.recipe.loader import validated
from lm_assets.recipe.schema import Recipe, Section
from lm_assets.recipe.urls import without_secrets


def dump_recipe(recipe: Recipe) -> dict[str, Any]:
    """Every key's value. A server's `extra_body` and the secrets in its address are left out."""
    values: dict[str, Any] = asdict(recipe) | {"extends": None, "sweep": {}, "halving": None}
    return json.loads(json.dumps(values, default=str), object_hook=_without_secrets)


def restore_recipe(values: dict[str, Any]) -> Recipe:
    """A key that `values` lacks gets its released default, and a key that no longer exists is dropped."""
    return validated(Recipe, _completed(Recipe, values), "the run's record")


def _without_secrets(values: dict[str, Any]) -> dict[str, Any]:
    is_server = isinstance(values.get("url"), str) and "name" in values
    if not is_server:
        return values
    return {key: values[key] for key in values if key != "extra_body"} | {
        "url": without_secrets(values["url"])
    }


def _completed(section: type[Section], values: Any) -> Any:
    if isinstance(values, list):
        return [_completed(section, item) for item in values]
    if not isinstance(values, dict):
        return values
    implied: dict[str, Any] = {key: {} for key, value in vars(section).items() if isinstance(value, Section)}
    return {
        key: _completed(inner, value) if (inner := section.subsection(key)) else value
        for key, value in (implied | RELEASED_DEFAULTS.get(section.__name__, {}) | values).items()
        if key in section.keys()  # noqa: SIM118
    }
