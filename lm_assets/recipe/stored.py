"""A loaded recipe as JSON, in a form that keeps its meaning when keys or defaults change."""

import json
from dataclasses import asdict
from typing import Any

from lm_assets.recipe.fingerprinting import RELEASED_DEFAULTS
from lm_assets.recipe.loader import validated
from lm_assets.recipe.schema import Recipe, Section
from lm_assets.recipe.schema.named_model import without_secrets


def dump_recipe(recipe: Recipe) -> dict[str, Any]:
    """Every key's value. Of a server, only the name and the address without its secrets are kept."""
    values: dict[str, Any] = asdict(recipe) | {"extends": None, "sweep": {}, "halving": None}
    return json.loads(json.dumps(_without_secrets(values), default=str))


def restore_recipe(values: dict[str, Any]) -> Recipe:
    """A key that `values` lacks gets its released default, and a key that no longer exists is dropped."""
    return validated(Recipe, _completed(Recipe, values), "the run's record")


def _without_secrets(value: Any) -> Any:
    if isinstance(value, dict) and isinstance(value.get("url"), str) and "name" in value:
        return {"url": without_secrets(value["url"]), "name": value["name"]}
    if isinstance(value, dict):
        return {key: _without_secrets(item) for key, item in value.items()}
    return list(map(_without_secrets, value)) if isinstance(value, tuple | list) else value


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
