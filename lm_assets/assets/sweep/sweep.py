"""sweep: a sweep's variants side by side, and which of them won."""

import math
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from typing import Any, NotRequired, TypedDict, cast

from lm_assets.assets.sweep.pausing import model_of
from lm_assets.assets.sweep.race import Fate, Race
from lm_assets.assets.sweep.side_by_side import Compared, incomparable, side_by_side, table
from lm_assets.engine.deferred import DeferredNode
from lm_assets.engine.graph import Graph
from lm_assets.engine.kind import AssetKind, Shown
from lm_assets.engine.node import Node, Nodes, ResultOf, Work
from lm_assets.engine.resolve.recipe import ResolvedRecipe
from lm_assets.errors import UserError
from lm_assets.progress import Log
from lm_assets.recipe.loader import load_recipe, variant_names
from lm_assets.recipe.schema import Recipe
from lm_assets.recipe.sweeps import WINNER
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
    fates: NotRequired[dict[str, Fate]]
    """With `halving`, how far each variant came."""


class Sweep(AssetKind[SweepMetrics]):
    name = "sweep"
    description = "The variants' settings, scores and curves, and which is the best."
    on_request = True
    headline = ("winner", "chosen_by", "score", "warning", "table", "curves")

    def inputs(self, lineage: list[Recipe]) -> list[str] | None:
        return [] if lineage[0].sweep else None

    def borrows(self, resolved: ResolvedRecipe) -> list[str]:
        if resolved.recipe.halving:  # It has only some of the variants finished.
            names = variant_names(resolved.store.project, resolved.name)
            return [f"{name}/{asset}" for name in names for asset in ("base_weights", "training_set")]
        return [f"{name}/{compared_by(recipe)}" for name, recipe in _variants(resolved).items()]

    def node(self, graph: Nodes) -> Node:
        store, halving = graph.resolved.store, graph.resolved.recipe.halving
        variants = [cast(Graph, graph).of(name) for name in variant_names(store.project, graph.resolved.name)]
        first = next((own.recipe.evaluation[0].label for own in variants if own.recipe.evaluation), None)
        settings = {"order": [own.name for own in variants], "evaluation": first}

        def comparing(finished: list[Graph], fates: dict[str, Fate], **inputs: Node) -> Node:
            nodes = {own.name: _compared_nodes(own) for own in finished}
            build = partial(_build, store, nodes, fates, first)
            return self.new_node(graph, build, {"variants": nodes, **inputs}, settings)

        if not halving:
            return comparing(variants, {})
        race = Race().node(graph, variants, halving)

        def resolve(result_of: ResultOf, log: Log) -> Node:
            fates = result_of(race).metrics["fates"]
            finished = [variant for variant in variants if fates[variant.name]["outcome"] == "finished"]
            return comparing(finished, fates, halving=race)

        return DeferredNode(self, graph, settings, {"halving": race}, resolve)

    def metadata(self, graph: Nodes, result: Result) -> dict[str, Any]:
        metrics: SweepMetrics = result.metrics
        shown: dict[str, Any] = {
            "table": Shown("table", metrics["table"]),
            "curves": Shown("png", (result.path / _CURVES).read_bytes()),
        }
        if winner := metrics["winner"]:
            shown |= {"winner": winner["recipe"], "score": winner["score"]}
        return shown

    def summary(self, graph: Nodes, result: Result, built: bool) -> str:
        metrics: SweepMetrics = result.metrics
        winner = metrics["winner"]
        verdict = winner and (
            f"The best by {metrics['chosen_by']} is {winner['recipe']}. "
            f"Recipes and commands can call it `{graph.resolved.name}{WINNER}`."
        )
        return "\n".join(filter(None, [aligned(metrics["table"]), metrics["warning"], verdict]))


def compared_by(recipe: Recipe) -> str:
    """The asset that gives a variant all the figures that it is compared by."""
    return "evaluation" if recipe.evaluation else recipe.result_asset


def _compared_nodes(variant: Graph) -> dict[str, Node]:
    scores = {"scores": variant.node("evaluation")} if variant.recipe.evaluation else {}
    return {"model": model_of(variant), **scores}


def _variants(resolved: ResolvedRecipe) -> dict[str, Recipe]:
    """Each variant, with a recipe that has the same assets. Loading hundreds is slow, and seldom needed."""
    project, recipe = resolved.store.project, resolved.recipe
    variants = dict.fromkeys(variant_names(project, resolved.name), recipe)
    sections = {key if recipe.adapter else key.partition(".")[0] for key in recipe.sweep}
    for name in variants if sections & {"adapter", "evaluation"} else ():
        with suppress(UserError):  # Its own assets say what is wrong.
            variants[name] = load_recipe(project, name)
    return variants


def _build(
    store: Store, variants: dict[str, dict[str, Node]], fates: dict[str, Fate], label: str | None, work: Work
) -> SweepMetrics:
    """`variants` are those that are finished."""
    from lm_assets.assets.sweep.comparison_figure import comparison_figure

    trained = {name: work.result(own["model"]) for name, own in variants.items()}
    scored = {name: work.result(own["scores"]).manifest for name, own in variants.items() if "scores" in own}
    paused = _paused(store, fates)
    every = side_by_side(store, [(name, own, scored.get(name)) for name, own in (trained | paused).items()])
    models, losers = every[: len(trained)], every[len(trained) :]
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
    models += losers
    write_document(work.folder / _VARIANTS, {"variants": list(map(asdict, models))})
    comparison_figure(models).savefig(work.folder / _CURVES, dpi=100)
    cells = table(models)
    order = sorted(range(len(cells[0])), key=lambda at: cells[0][at] not in ("recipe", column))
    rows = [[row[at] for at in order] for row in cells]
    found = SweepMetrics(variants=len(models), chosen_by=column, winner=winner, table=rows, warning=warning)
    return (
        {**found, "variants": len(fates), "table": _with_fates(rows, fates), "fates": fates}
        if fates
        else found
    )


def _paused(store: Store, fates: dict[str, Fate]) -> dict[str, Result]:
    """Each loser's model as far as it came, from the best to the worst."""
    found = {
        name: model
        for name, fate in fates.items()
        if fate["outcome"] != "finished" and (model := store.find(fate["asset"], fate["fingerprint"] or "-"))
    }

    def place(name: str) -> tuple[bool, int, float]:
        return fates[name]["outcome"] == "diverged", -fates[name]["step"], found[name].metrics["val_loss"]

    return {name: found[name] for name in sorted(found, key=place)}


def _with_fates(table: list[list[str]], fates: dict[str, Fate]) -> list[list[str]]:
    """A column says where each variant ended, in place of the setting that paused it there."""
    header, *rows = table
    shown = {row[0] for row in rows}
    rows += [[name, *["-"] * len(header[1:])] for name in fates if name not in shown]
    outcomes = ["{outcome} at step {step:,}".format_map(fates[row[0]]) for row in rows]
    others = [at for at, name in enumerate(header) if at > 1 and name != "train.stop_at_step"]
    return [
        [*row[:2], outcome, *(row[at] for at in others)]
        for row, outcome in zip([header, *rows], ["outcome", *outcomes], strict=True)
    ]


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
