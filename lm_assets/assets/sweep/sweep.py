"""sweep: a sweep's variants side by side, and which of them won."""

import math
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from typing import Any, NotRequired, TypedDict, cast

from lm_assets.assets.sweep.pausing import model_of
from lm_assets.assets.sweep.race import Race, VariantOutcome
from lm_assets.assets.sweep.ranking import criterion
from lm_assets.assets.sweep.side_by_side import incomparable, side_by_side, table
from lm_assets.engine.deferred import DeferredNode
from lm_assets.engine.graph import Graph
from lm_assets.engine.kind import AssetKind, Shown
from lm_assets.engine.node import Node, Nodes, ResultOf, Work
from lm_assets.engine.resolve.recipe import ResolvedRecipe
from lm_assets.errors import UserError
from lm_assets.evaluation.scores import threshold_checks
from lm_assets.progress import Log
from lm_assets.recipe.loader import load_recipe, variant_names
from lm_assets.recipe.schema import Recipe
from lm_assets.recipe.sweeps import WINNER
from lm_assets.store.result import Result
from lm_assets.store.store import Store
from lm_assets.store.versioned_json import read_document, write_document
from lm_assets.text_tables import aligned

_VARIANTS, _CURVES = "variants.json", "curves.png"

Outcomes = dict[str, VariantOutcome]


class Winner(TypedDict):
    recipe: str
    asset: str
    fingerprint: str
    score: float


class SweepMetrics(TypedDict):
    variants: int
    chosen_by: str | None
    """The column of its table that decides. There is none if no figure can be compared."""
    winner: Winner | None
    table: list[list[str]]
    """The header, and then the variants from the best to the worst. The second column decides."""
    warning: str | None
    fates: NotRequired[Outcomes]
    """With `halving`, how far each variant came."""


class Sweep(AssetKind[SweepMetrics]):
    name = "sweep"
    description = "The variants' settings, scores and curves, and which is the best."
    version = 2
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
        first = next((one.recipe.evaluation[0].label for one in variants if one.recipe.evaluation), None)
        settings: dict[str, Any] = {"order": [one.name for one in variants], "evaluation": first}
        if thresholds := {one.name: _thresholds(one.recipe) for one in variants if one.recipe.has_thresholds}:
            settings["thresholds"] = thresholds

        def comparing(finished: list[Graph], outcomes: Outcomes, **inputs: Node) -> Node:
            nodes = {one.name: _compared_nodes(one) for one in finished}
            build = partial(_build, finished, outcomes, first)
            return self.new_node(graph, build, {"variants": nodes, **inputs}, settings)

        if not halving:
            return comparing(variants, {})
        race = Race().node(graph, variants, halving)

        def resolve(result_of: ResultOf, log: Log) -> Node:
            outcomes = result_of(race).metrics["fates"]
            finished = [variant for variant in variants if outcomes[variant.name]["outcome"] == "finished"]
            return comparing(finished, outcomes, halving=race)

        return DeferredNode(self, graph, settings, {"halving": race}, resolver=resolve)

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
        lines = [aligned(metrics["table"]), metrics["warning"]]
        if winner := metrics["winner"]:
            best = f"The best by {metrics['chosen_by']} is {winner['recipe']}."
            lines.append(f"{best} Recipes and commands can call it `{graph.resolved.name}{WINNER}`.")
        return "\n".join(filter(None, lines))


def stored_variants(sweep: Result) -> dict[str, str]:
    """The fingerprint of each variant's model, from the best to the worst."""
    variants = (read_document(sweep.path / _VARIANTS) or {}).get("variants", ())
    return {variant["recipe"]: variant["fingerprint"] for variant in variants}


def compared_by(recipe: Recipe) -> str:
    """The asset that gives a variant all the figures that it is compared by."""
    return "evaluation" if recipe.evaluation else recipe.result_asset


def _thresholds(recipe: Recipe) -> list[list[Any]]:
    return [[entry.at_least, entry.at_most, entry.no_worse_than_base] for entry in recipe.evaluation]


def _compared_nodes(variant: Graph) -> dict[str, Node]:
    scores = {"scores": variant.node("evaluation")} if variant.recipe.evaluation else {}
    return {"model": model_of(variant), **scores}


def _variants(resolved: ResolvedRecipe) -> dict[str, Recipe]:
    """Each variant, with a recipe that has the same assets. Loading hundreds is slow, and seldom needed."""
    project, recipe = resolved.store.project, resolved.recipe
    variants = dict.fromkeys(variant_names(project, resolved.name), recipe)
    sections = {key if recipe.adapter else key.partition(".")[0] for key in recipe.sweep}
    for name in variants if sections & {"adapter", "evaluation"} else ():
        with suppress(UserError):  # Its assets say what is wrong.
            variants[name] = load_recipe(project, name)
    return variants


def _build(finished: list[Graph], outcomes: Outcomes, label: str | None, work: Work) -> SweepMetrics:
    """`label` names the entry of the evaluation that chooses the winner."""
    from lm_assets.assets.sweep.comparison_figure import comparison_figure

    store, trained = finished[0].store, {graph.name: work.result(model_of(graph)) for graph in finished}
    scored = {
        graph.name: work.result(graph.node("evaluation")) for graph in finished if graph.recipe.evaluation
    }
    compared = side_by_side(store, trained | _paused(store, outcomes), scored)
    models, losers = compared[: len(trained)], compared[len(trained) :]
    failed = [graph.name for graph in finished if graph.name in scored and _fails(graph, scored[graph.name])]
    chosen, winner, warnings = criterion(models, scored.values(), label), None, [incomparable(models)]
    if chosen:
        column, sign = chosen.column, -1 if chosen.higher_is_better else 1
        models.sort(key=lambda model: (math.isnan(model.metrics[column]), sign * model.metrics[column]))
        models.sort(key=lambda model: model.recipe in failed)
        best, asset = models[0], trained[models[0].recipe].manifest["asset"]
        if best.recipe in failed:
            warnings.append("Every variant fails its thresholds, so none wins.")
        else:
            winner = Winner(
                recipe=best.recipe, asset=asset, fingerprint=best.fingerprint, score=best.metrics[column]
            )
    else:
        warnings.append(
            "No figure can choose a winner. Give the sweep one file as `data.validation`, or score it."
        )
    models += losers
    write_document(work.folder / _VARIANTS, {"variants": list(map(asdict, models))})
    comparison_figure(models).savefig(work.folder / _CURVES, dpi=100)
    cells, chosen_by = table(models), chosen.column if chosen else None
    order = sorted(range(len(cells[0])), key=lambda at: cells[0][at] not in ("recipe", chosen_by))
    rows = [[row[at] for at in order] for row in cells]
    if any(graph.recipe.has_thresholds for graph in finished):
        marks = {"recipe": "thresholds"} | dict.fromkeys(scored, "passed") | dict.fromkeys(failed, "FAILED")
        rows = [[*row[:2], marks.get(row[0], "-"), *row[2:]] for row in rows]
    warning = "\n".join(filter(None, warnings)) or None
    metrics = SweepMetrics(
        variants=len(models), chosen_by=chosen_by, winner=winner, table=rows, warning=warning
    )
    if outcomes:
        metrics |= {"variants": len(outcomes), "table": _with_outcomes(rows, outcomes), "fates": outcomes}
    return metrics


def _fails(variant: Graph, scores: Result) -> bool:
    return not all(
        check.passed for check in threshold_checks(variant.recipe.evaluation, scores.metrics["results"])
    )


def _paused(store: Store, outcomes: Outcomes) -> dict[str, Result]:
    """Each loser's model at the last rung that it reached, from the best to the worst."""
    losers = {name: entry for name, entry in outcomes.items() if entry["outcome"] != "finished"}
    ranks, models = {}, {}
    for name, entry in losers.items():
        if model := store.find(entry["asset"], entry["fingerprint"] or "-"):
            ranks[name] = (entry["outcome"] == "diverged", -entry["step"], model.metrics["val_loss"])
            models[name] = model
    return {name: models[name] for name in sorted(ranks, key=ranks.__getitem__)}


def _with_outcomes(table: list[list[str]], outcomes: Outcomes) -> list[list[str]]:
    """Adds a column that says where each variant ended, in place of the setting that paused it there."""
    header, *rows = table
    shown = {row[0] for row in rows}
    rows += [[name, *["-"] * len(header[1:])] for name in outcomes if name not in shown]
    endings = ["{outcome} at step {step:,}".format_map(outcomes[row[0]]) for row in rows]
    others = [at for at, name in enumerate(header) if at > 1 and name != "train.stop_at_step"]
    pairs = zip([header, *rows], ["outcome", *endings], strict=True)
    return [[*row[:2], ending, *(row[at] for at in others)] for row, ending in pairs]
