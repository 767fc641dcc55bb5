"""Several trained models side by side: the settings in which they differ, and their figures."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from lm_assets.assets.data.training_set import first_shard
from lm_assets.assets.evaluation.stored_evaluation import StoredEvaluation
from lm_assets.recipe.fingerprinting import stored_setting
from lm_assets.store.records import last_builds
from lm_assets.store.result import Result
from lm_assets.store.store import Store

_METRICS = (
    "steps",
    "tokens",
    "train_loss",
    "base_val_loss",
    "val_loss",
    "tokens_per_second",
    "peak_memory_gb",
)


@dataclass(frozen=True)
class Compared:
    recipe: str
    fingerprint: str
    settings: dict[str, Any]
    """Only those in which the models differ."""
    metrics: dict[str, float]
    losses: dict[str, Any]
    validation_rows: str | None
    """Identifies the rows that its validation loss is on."""
    scored_on: dict[str, str]
    """For each score of its evaluation, identifies the rows, their references and any function or judge."""


def side_by_side(store: Store, models: Iterable[tuple[str, Result, dict[str, Any] | None]]) -> list[Compared]:
    """Each model comes with its name, and the manifest of its evaluation if it has one."""
    found = []
    for recipe, result, scored in models:
        metrics = {key: result.metrics[key] for key in _METRICS if key in result.metrics}
        terms = {}
        if stored := scored and store.find("evaluation", scored["fingerprint"]):
            evaluation = StoredEvaluation(store, stored)
            for label in stored.metrics["results"]:
                name, value = evaluation.first_score(label)
                metrics[f"{label} {name}"], terms[f"{label} {name}"] = value, evaluation.terms(label)
        losses = json.loads((result.path / "losses.json").read_bytes())
        rows = _validation_rows(store, recipe, result) if "val_loss" in metrics else None
        settings = _settings(store, result.manifest)
        found.append(Compared(recipe, result.fingerprint, settings, metrics, losses, rows, terms))
    keys = sorted({key for model in found for key in model.settings})
    values = {key: [_setting(model.settings, key) for model in found] for key in keys}
    for place, model in enumerate(found):
        model.settings.clear()
        model.settings.update({k: own[place] for k, own in values.items() if own.count(own[0]) < len(own)})
    return found


def table(models: list[Compared]) -> list[list[str]]:
    rows = [{"recipe": model.recipe} | model.settings | model.metrics for model in models]
    header = list(dict.fromkeys(key for row in rows for key in row))
    return [header, *([_cell(row.get(key)) for key in header] for row in rows)]


def incomparable(models: list[Compared]) -> str | None:
    """Why their validation losses or their scores cannot be compared, if they cannot."""
    reasons = []
    if unlike := _unlike({model.recipe: model.validation_rows for model in models}):
        reasons.append(
            f"These were validated on different rows, so their losses cannot be compared: {unlike}. "
            "Give them one file as `data.validation`."
        )
    for score in dict.fromkeys(score for model in models for score in model.scored_on):
        if unlike := _unlike({model.recipe: model.scored_on.get(score) for model in models}):
            reasons.append(
                "These were scored on different rows or references, or by another function or judge, so "
                f"their `{score}` cannot be compared: {unlike}."
            )
    return "\n".join(reasons) or None


def _unlike(identities: dict[str, str | None]) -> str | None:
    """The names in groups that are alike, where there is more than one group."""
    groups: dict[str, list[str]] = {}
    for name, identity in identities.items():
        if identity:
            groups.setdefault(identity, []).append(name)
    return " | ".join(map(", ".join, groups.values())) if len(groups) > 1 else None


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 100 else f"{value:.5g}"
    return "-" if value is None else value if isinstance(value, str) else json.dumps(value)


def _validation_rows(store: Store, recipe: str, model: Result) -> str:
    """By the latest training set that was found to give the model."""
    last = last_builds(store, recipe).get(model.manifest["asset"], {}).get("", {})
    inputs = last["inputs"] if last.get("fingerprint") == model.fingerprint else model.manifest["inputs"]
    index = store.manifest("training_set", inputs["training_set"]) or {}
    return index.get("metrics", {}).get("validation_digest", inputs["training_set"])


def _settings(store: Store, manifest: dict[str, Any]) -> dict[str, Any]:
    inputs, settings = manifest["inputs"], dict(manifest["settings"])
    settings |= {"asset": manifest["asset"], "base_weights": inputs["base_weights"][:8]}
    if data := store.manifest("training_set", inputs["training_set"]):
        settings |= data["settings"] | (first_shard(store, manifest) or {}).get("settings", {})
    content = manifest.get("contents", {}).get(inputs["training_set"], inputs["training_set"])
    return settings | {"training_set": content[:8]}


def _setting(settings: dict[str, Any], key: str) -> Any:
    without_adapter = key.startswith("adapter.") and settings["asset"] != "lora_adapter"
    return None if without_adapter else stored_setting(settings, key)
