"""sweep: a sweep's variants side by side, and which of them won."""

import math
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from typing import Any, TypedDict

from lm_assets.assets import pictures
from lm_assets.assets.side_by_side import Compared, incomparable, side_by_side, table
from lm_assets.engine.kind import AssetKind, Nodes, Shown
from lm_assets.engine.node import Node, Work
from lm_assets.engine.resolved import ResolvedRecipe
from lm_assets.errors import UserError
from lm_assets.recipe.loader import load_recipe, variant_names
from lm_assets.recipe.schema import Recipe
from lm_assets.store.result import Result
from lm_assets.store.store import Store
from lm_assets.store.versioned_json import write_document
from lm_assets.text_tables import aligned

_VARIANTS, _CURVES = "variants.json", "curves.png"


class Winner(TypedDict):
    recipe: str
    asset: str
    fingerprint: str
    score: float


class SweepMetrics(TypedDict):
    variants: int
    chosen_by: str | None
    """The column of its table that decides. There is none if the variants share no score."""
    winner: Winner | None
    table: list[list[str]]
    """The header, and then the variants from the best to the worst. The second column decides."""
    warning: str | None


class Sweep(AssetKind[SweepMetrics]):
    name = "sweep"
    description = "The variants' settings, scores and curves, and which is the best."
    on_request = True
    headline = ("winner", "chosen_by", "score", "warning", "table", "curves")

    def inputs(self, lineage: list[Recipe]) -> list[str] | None:
        return [] if lineage[0].sweep else None

    def borrows(self, resolved: ResolvedRecipe) -> list[str]:
        return [f"{name}/{compared_by(recipe)}" for name, recipe in _variants(resolved).items()]

    def node(self, graph: Nodes) -> Node:
        resolved, recipes, variants = graph.resolved, _variants(graph.resolved), {}
        first = next((recipe.evaluation[0].label for recipe in recipes.values() if recipe.evaluation), None)
        for name, recipe in recipes.items():
            assets = {"model": recipe.result_asset} | ({"scores": "evaluation"} if recipe.evaluation else {})
            variants[name] = {part: graph.node(f"{name}/{asset}") for part, asset in assets.items()}
        build = partial(_build, resolved.store, variants, first)
        settings = {"order": list(variants), "evaluation": first}
        return self.new_node(graph, build, {"variants": variants}, settings)

    def metadata(self, graph: Nodes, result: Result) -> dict[str, Any]:
        metrics: SweepMetrics = result.metrics
        shown: dict[str, Any] = {
            "table": Shown("table", metrics["table"]),
            "curves": pictures.embedded((result.path / _CURVES).read_bytes(), "Curves of the variants"),
        }
        if winner := metrics["winner"]:
            shown |= {"winner": winner["recipe"], "score": winner["score"]}
        return shown

    def summary(self, graph: Nodes, result: Result, built: bool) -> str:
        metrics: SweepMetrics = result.metrics
        winner = metrics["winner"]
        verdict = winner and f"The best by {metrics['chosen_by']} is {winner['recipe']}."
        return "\n".join(filter(None, [aligned(metrics["table"]), metrics["warning"], verdict]))


def compared_by(recipe: Recipe) -> str:
    """The asset that gives a variant all the figures that it is compared by."""
    return "evaluation" if recipe.evaluation else recipe.result_asset


def _variants(resolved: ResolvedRecipe) -> dict[str, Recipe]:
    """Each variant, with a recipe that has the same assets. Loading hundreds is slow, and seldom needed."""
    project, recipe = resolved.store.project, resolved.recipe
    variants = dict.fromkeys(variant_names(project, resolved.name), recipe)
    sections = {key if recipe.adapter else key.partition(".")[0] for key in recipe.sweep}
    for name in variants if sections & {"adapter", "evaluation"} else ():
        with suppress(UserError):  # Its own assets say what is wrong.
            variants[name] = load_recipe(project, name)
    return variants


def _build(store: Store, variants: dict[str, dict[str, Node]], label: str | None, work: Work) -> SweepMetrics:
    from lm_assets.assets.comparison_figure import comparison_figure

    trained = {name: work.result(own["model"]) for name, own in variants.items()}
    scored = {name: work.result(own["scores"]).manifest for name, own in variants.items() if "scores" in own}
    models = side_by_side(store, [(name, own, scored.get(name)) for name, own in trained.items()])
    column, sign = _criterion(
        models, [own["metrics"]["results"].get(label) for own in scored.values()], label
    )
    winner, warning = None, incomparable(models)
    if column:
        models.sort(key=lambda model: _place(sign * model.metrics[column]))
        best, asset = models[0], trained[models[0].recipe].manifest["asset"]
        winner = Winner(
            recipe=best.recipe, asset=asset, fingerprint=best.fingerprint, score=best.metrics[column]
        )
    else:
        warning = "No score can choose a winner. Give the sweep an `evaluation` or `data.validation`."
    write_document(work.folder / _VARIANTS, {"variants": list(map(asdict, models))})
    comparison_figure(models).savefig(work.folder / _CURVES, dpi=100)
    cells = table(models)
    order = sorted(range(len(cells[0])), key=lambda at: cells[0][at] not in ("recipe", column))
    rows = [[row[at] for at in order] for row in cells]
    return SweepMetrics(variants=len(models), chosen_by=column, winner=winner, table=rows, warning=warning)


def _criterion(models: list[Compared], results: list[Any], label: str | None) -> tuple[str | None, int]:
    """That evaluation's score, or else the validation loss, with the sign that puts the best first."""
    columns = [
        (f"{label} {next(iter(own['scores']))}", -1 if own["higher_is_better"] else 1)
        for own in results
        if own
    ]
    shared = (own for own in [*columns, ("val_loss", 1)] if all(own[0] in model.metrics for model in models))
    return next(shared, (None, 1))


def _place(score: float) -> float:
    return math.inf if math.isnan(score) else score
