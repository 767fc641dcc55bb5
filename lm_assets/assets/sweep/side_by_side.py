"""Several trained models side by side: the settings in which they differ, and their figures."""

import json
from dataclasses import dataclass
from typing import Any

from lm_assets.assets.data.training_set import first_shard
from lm_assets.assets.evaluation.stored_evaluation import StoredEvaluation
from lm_assets.recipe.fingerprinting import stored_setting
from lm_assets.store.hashing import hash_value
from lm_assets.store.records import History
from lm_assets.store.result import Result
from lm_assets.store.store import Store

_METRICS = (
    *("val_reward", "base_val_reward", "train_reward", "val_accuracy", "val_margin"),
    *("val_loss", "base_val_loss", "train_loss", "steps", "tokens"),
)
# Where rewards are trained on, the losses are the rewards negated, and noise around zero.
_LOSSES = ("val_loss", "base_val_loss", "train_loss")
_COSTS = ("tokens_per_second", "peak_memory_gb")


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
    """For each score and each figure from validation, identifies all that it depends on but the model."""


def side_by_side(store: Store, models: dict[str, Result], evaluations: dict[str, Result]) -> list[Compared]:
    """Both dictionaries go by the models' names. A model need not have an evaluation."""
    settings = [_settings(store, model.manifest) for model in models.values()]
    values = {key: [_setting(stored, key) for stored in settings] for key in sorted(set().union(*settings))}
    varied = {key: column for key, column in values.items() if column.count(column[0]) < len(column)}
    history, compared = History(store), []
    for place, (name, model) in enumerate(models.items()):
        metrics, scored_on = {}, {}
        for label in evaluations[name].metrics["results"] if name in evaluations else ():
            evaluation = StoredEvaluation(store, evaluations[name])
            score, value = evaluation.first_score(label)
            metrics[key := f"{label} {score}"], scored_on[key] = value, evaluation.comparison_key(label)
        losses = json.loads((model.path / "losses.json").read_bytes())
        # The training set that last gave the model may be newer than the one that it was trained from.
        index = (history.latest(model.fingerprint, name) or model.manifest)["inputs"]["training_set"]
        sizes = (store.manifest("training_set", index) or {}).get("metrics", {})
        rows = sizes.get("validation_digest", index) if "val_loss" in model.metrics else None
        shown = [
            key for key in _METRICS + _COSTS if key not in _LOSSES or "train_reward" not in model.metrics
        ]
        metrics |= {key: model.metrics[key] for key in shown if key in model.metrics}
        terms = _validation_terms(store, model.manifest, settings[place])
        scored_on |= {key: hash_value([rows, terms[key]]) for key in terms if key in metrics}
        differing = {key: column[place] for key, column in varied.items()}
        compared.append(Compared(name, model.fingerprint, differing, metrics, losses, rows, scored_on))
    return compared


def _validation_terms(store: Store, manifest: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    """What each figure from validation depends on, besides the model and the held-out rows."""
    inputs, shard = manifest["inputs"], first_shard(store, manifest) or {"inputs": {}}
    objective = {key: value for key, value in settings.items() if key.startswith("objective.")}
    targets = [shard["inputs"].get("tokenizer"), stored_setting(settings, "data.train_on")]
    reference = (
        [inputs["base_weights"], inputs.get("starting_adapter")] if "reference_scores" in inputs else None
    )
    played = [inputs.get("agent"), inputs.get("judge"), objective.get("objective.criteria")]
    played = played if any(played) else []
    rewards = [
        inputs.get("rewards"),
        objective.get("objective.rewards"),
        objective.get("objective.reward_weights"),
        *played,
    ]
    return {
        "val_loss": [targets, objective, inputs.get("teacher"), reference, *played],
        "val_reward": rewards,
        "val_accuracy": None,
    }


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
    elif unlike := _unlike({model.recipe: model.scored_on.get("val_loss") for model in models}):
        reasons.append(
            f"These differ in objective, tokenizer or targets, so their losses cannot be compared: {unlike}."
        )
    for score in dict.fromkeys(score for model in models for score in model.scored_on):
        if score in _METRICS and (reasons or score == "val_loss"):
            continue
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
