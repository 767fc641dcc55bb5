"""Which of a recipe's values go into a fingerprint, and in what form."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from lm_assets.recipe.schema import Section

RELEASED_DEFAULTS = json.loads(Path(__file__).with_name("released_defaults.json").read_bytes())
"""What a key means where a stored manifest leaves it out. A new key is added here with the value that keeps
the behaviour before it. No entry is ever changed or removed."""

_ROUNDING = "changes how a run goes, and its result only by rounding"
_THRESHOLD = "is checked against stored scores each time"
_RUNGS = "says which of a sweep's variants are finished, and changes none of them"
HARMLESS = {
    "train.processes": _ROUNDING,
    "train.sharding": _ROUNDING,
    "train.memory_gb": _ROUNDING,
    "train.micro_batch_tokens": _ROUNDING,
    "train.gradient_checkpointing": _ROUNDING,
    "adapter.eva.memory_gb": _ROUNDING,
    "train.checkpoint_every": "says when a run is saved",
    "train.keep_checkpoints": "says which checkpoints outlive a run",
    "tracking.trackers": "says where metrics go",
    "tracking.every": "says where metrics go",
    "tracking.project": "says where metrics go",
    "evaluation.at_least": _THRESHOLD,
    "evaluation.at_most": _THRESHOLD,
    "evaluation.no_worse_than_base": _THRESHOLD,
    "halving.at": _RUNGS,
    "halving.keep": _RUNGS,
    "retrain": "says when the sensor asks for a build",
    "sweep": "gives other keys their values",
    "extends": "gives other keys their values",
    "version": "names the file's format",
}
"""The keys that are in no fingerprint, each with the reason."""


def settings_of(prefix: str, section: Section, keys: Iterable[str]) -> dict[str, Any]:
    """A section's values by dotted key.

    A value is left out where it is the key's released default. So a new key changes no fingerprint, and a
    new default for an old key does.
    """
    defaults = RELEASED_DEFAULTS[type(section).__name__]
    values = {key: _plain(getattr(section, key)) for key in keys}
    return {
        f"{prefix}.{key}": value for key, value in values.items() if value != _plain(defaults.get(key, ...))
    }


def stored_setting(settings: Mapping[str, Any], key: str) -> Any:
    """The value of a dotted key in a manifest's settings, also where the manifest leaves it out."""
    if key in settings:
        return settings[key]
    *_, section, name = f".{key}".split(".")
    by_prefix = {title.lower(): defaults for title, defaults in RELEASED_DEFAULTS.items()}
    return by_prefix.get(section, {}).get(name)


def direct_keys(prefix: str, section: Section) -> list[str]:
    """A section's keys that go into a fingerprint, without those of the sections inside it."""
    keys = [key for key in section.keys() if not section.subsection(key)]  # noqa: SIM118
    return [key for key in keys if f"{prefix}.{key}" not in HARMLESS]


def _plain(value: Any) -> Any:
    if isinstance(value, Section):
        return {key: _plain(item) for key, item in vars(value).items()}
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value]
    return int(value) if isinstance(value, float) and value % 1 == 0 else value
