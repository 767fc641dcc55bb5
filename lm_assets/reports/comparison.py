"""What was stored about several recipes' current models, side by side."""

import json
from dataclasses import dataclass, is_dataclass
from typing import Any

from lm_assets.assets.kinds import trained_assets
from lm_assets.assets.training_set import first_shard
from lm_assets.errors import UserError
from lm_assets.recipe.loader import recipe_names, variant_names
from lm_assets.recipe.schema import Adapter, Data, Model, Train
from lm_assets.store.outputs import current_output, current_outputs, output_path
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


def compare(store: Store, named: list[str]) -> list[Compared]:
    """A sweep's name stands for those of its variants that are built."""
    outputs, trained, found = current_outputs(store), trained_assets(), []
    built = {recipe: asset for recipe, asset in outputs if asset in trained}
    for recipe in [recipe for recipe in built if all((recipe, asset) in outputs for asset in trained)]:
        built[recipe] = max(trained, key=lambda asset: output_path(store, recipe, asset).lstat().st_mtime)
    recipes: list[str] = [] if named else list(built)
    for name in named:
        own = [recipe for recipe in variant_names(store.project, name) if recipe in built] or [name]
        if own[0] not in built:
            state = "has not been trained yet" if name in recipe_names(store.project) else "is no recipe"
            raise UserError(f"`{name}` {state}. Those with a model are: {', '.join(built) or 'none'}.")
        recipes += own
    if not recipes:
        raise UserError("No model has been trained yet, so there is nothing to compare.")
    for recipe in dict.fromkeys(recipes):
        result = current_output(store, recipe, built[recipe])
        metrics = {key: result.metrics[key] for key in _METRICS if key in result.metrics}
        scored = store.manifest("evaluation", outputs.get((recipe, "evaluation"), "none"))
        if scored and scored["inputs"].get(built[recipe]) == result.fingerprint:
            for label, entry in scored["metrics"]["results"].items():
                name, score = next(iter(entry["scores"].items()))
                metrics[f"{label} {name}"] = score["trained"]["value"]
        losses = json.loads((result.path / "losses.json").read_bytes())
        rows = _validation_rows(store, recipe, result) if "val_loss" in metrics else None
        found.append(
            Compared(recipe, result.fingerprint, _settings(store, result.manifest), metrics, losses, rows)
        )
    keys = sorted({key for model in found for key in model.settings})
    values = {
        key: [model.settings.get(key, _default(key, model.settings)) for model in found] for key in keys
    }
    for place, model in enumerate(found):
        model.settings.clear()
        model.settings.update({k: own[place] for k, own in values.items() if own.count(own[0]) < len(own)})
    return found


def _validation_rows(store: Store, recipe: str, model: Result) -> str:
    """By the latest training set that was found to give the model, since the first release's did not say."""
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


def _default(key: str, others: dict[str, Any]) -> Any:
    """A manifest leaves out the keys that have their default."""
    first, *rest = key.split(".")
    value: Any = {"model": Model, "data": Data, "adapter": Adapter, "train": Train}.get(first)
    if first == "adapter" and others["asset"] != "lora_adapter":
        return None
    for part in rest:
        value = getattr(value, part, None) if is_dataclass(value) else None
    return list(value) if isinstance(value, tuple) else value
