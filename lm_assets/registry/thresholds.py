"""Whether a stored model has passed its recipe's thresholds, for the commands that ship it."""

from contextlib import suppress
from typing import NamedTuple

from lm_assets.assets.kinds import open_graph
from lm_assets.engine.builder import Builder
from lm_assets.errors import UserError
from lm_assets.evaluation.scores import check_names, threshold_checks
from lm_assets.progress import Log
from lm_assets.recipe.loader import all_recipes, is_built_in, load_recipe
from lm_assets.recipe.schema import Recipe
from lm_assets.recipe.stored import restore_recipe
from lm_assets.registry.evaluations import Evaluations
from lm_assets.registry.references import find_model, recipe_giving, recipe_models
from lm_assets.store.records import History
from lm_assets.store.result import Result
from lm_assets.store.runs import run_record
from lm_assets.store.store import Store
from lm_assets.store.tags import current_tags


class Shippable(NamedTuple):
    model: Result
    remark: str | None
    """Why the model that the name stands for now was passed over."""


def held_back(store: Store, ref: str, model: Result, log: Log | None = None) -> str | None:
    """Why the model may not ship, if it may not. With a `log`, a missing evaluation is built first."""
    if not (recipe := _recipe_of(store, ref, model)) or not recipe.has_thresholds:
        return None
    if log and (name := recipe_giving(store, model, ref)):
        graph = open_graph(store, name)
        if (recipe := graph.recipe).has_thresholds:
            Builder(store, log).ensure([graph.node("evaluation")])
        ref = name
    guarding = tuple(entry for entry in recipe.evaluation if check_names(entry))
    if not guarding:
        return None
    if not (scores := Evaluations(store).of(ref, model, [entry.label for entry in guarding])):
        return "it has thresholds, and has not been evaluated"
    checks = threshold_checks(guarding, scores.result.metrics["results"])
    reasons = "; ".join(check.reason for check in checks if not check.passed)
    return f"it fails its thresholds ({reasons})" if reasons else None


def model_to_serve(store: Store, ref: str, log: Log | None = None) -> Shippable:
    """A tag's model, since the tag was guarded. For a recipe, the latest of its models that passed."""
    model = find_model(store, ref)
    if ref in current_tags(store) or not (reason := held_back(store, ref, model, log)):
        return Shippable(model, None)
    remark = f"The model {model.fingerprint[:12]} is held back, since {reason}."
    built = (record for record in reversed(History(store).records) if record["recipe"] == ref)
    for asset, fingerprint in dict.fromkeys((record["asset"], record["fingerprint"]) for record in built):
        earlier = store.find(asset, fingerprint) if asset in ("lora_adapter", "trained_model") else None
        if earlier and not held_back(store, ref, earlier):
            return Shippable(earlier, remark)
    raise UserError(f"{remark} To serve it anyway: lm-assets tag --force {ref} trial, and serve `trial`.")


def _recipe_of(store: Store, ref: str, model: Result) -> Recipe | None:
    """The recipe that `ref` is, or else one whose current model this is, or else the one in its record."""
    current = [
        name for name, (_, fingerprint) in recipe_models(store).items() if fingerprint == model.fingerprint
    ]
    record = run_record(store, model.fingerprint)
    for name in (ref, *current):
        with suppress(UserError):
            if name in all_recipes(store.project) and not is_built_in(store.project, name):
                return load_recipe(store.project, name)
    return restore_recipe(record["lineage"][0]) if record else None
