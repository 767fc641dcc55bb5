"""evaluation: the trained model's scores beside the base's, with every prediction."""

import json
import shutil
from collections.abc import Iterator
from functools import partial
from importlib.metadata import version
from typing import Any, TypedDict

from lm_assets.assets.base.answering_model import borrowed_assets
from lm_assets.assets.data.image_features import ImageFeatures, may_change_tower
from lm_assets.assets.evaluation import predictions, questions, verdicts
from lm_assets.assets.evaluation.rollouts import EvaluationRollouts
from lm_assets.assets.evaluation.stored_evaluation import StoredEvaluation, json_lines
from lm_assets.assets.model.card import write_card
from lm_assets.data.output.spec import OutputSpec
from lm_assets.engine.kind import AssetKind, CheckResult, Shown
from lm_assets.engine.node import Content, Node, Nodes, Work
from lm_assets.engine.resolve.recipe import ResolvedRecipe
from lm_assets.evaluation import judging, review_text, scores
from lm_assets.evaluation.answer_rules import MATH_VERIFY_RULES
from lm_assets.evaluation.rewards import Reward
from lm_assets.recipe import schema
from lm_assets.recipe.rules.data import scores_training_rows
from lm_assets.recipe.schema import Recipe
from lm_assets.store.hashing import hash_value
from lm_assets.store.records import all_builds
from lm_assets.store.result import Result
from lm_assets.text_tables import aligned, markdown
from lm_assets.worker.job import PREDICTIONS, QUESTIONS

_SHOWN = 5


class EvaluationMetrics(TypedDict):
    results: dict[str, Any]
    """By each entry's label: its `examples`, `scores` and whether `higher_is_better`.

    Some have each side's count of answers that were `cut_off`, a judge's `counts`, or `training_rows`.
    `metric: labels` adds `labels`, `confusions` and `reliability`, and `metric: json` adds `fields`.
    `metric: environment` adds each side's count of `endings`.
    """


class Evaluation(AssetKind[EvaluationMetrics]):
    name = "evaluation"
    description = "The result's scores beside the base's, with every prediction."
    version = 2
    on_request = checks_block = True

    def inputs(self, lineage: list[Recipe]) -> list[str] | None:
        return [lineage[0].result_asset] if lineage[0].evaluations else None

    def borrows(self, resolved: ResolvedRecipe) -> list[str]:
        judges = (borrowed_assets(resolved, entry.judge) for entry in resolved.recipe.evaluation)
        return list(dict.fromkeys(asset for assets in judges for asset in assets))

    def node(self, graph: Nodes) -> Node:
        recipe = graph.resolved.recipe
        parts: dict[schema.Evaluation, dict[str, Node]] = {}
        for entry in recipe.evaluations:
            asked = None if entry.task else questions.node(graph, entry)
            features = None
            if asked and "processor" in asked.inputs and not may_change_tower(recipe):
                features = ImageFeatures().node_for(graph, asked, hidden=True)
            parts[entry] = {
                side: predictions.node(graph, entry, side, asked, features) for side in scores.SIDES
            }
            parts[entry] |= {"questions": asked} if asked else {}
            if entry.metric == "judge":
                parts[entry] = parts[entry] | {"verdicts": verdicts.node(graph, entry, parts[entry])}
        functions = {entry: questions.scoring_function(graph.resolved, entry) for entry in parts}
        trained_on = [entry.label for entry in parts if scores_training_rows(recipe, entry)]

        def build(work: Work) -> EvaluationMetrics:
            output = (
                OutputSpec.read(work.result(graph.node(recipe.result_asset)).path) if recipe.output else None
            )
            results = {
                entry.label: _score(entry, parts[entry], functions[entry], output, work) for entry in parts
            }
            for label in trained_on:
                results[label]["training_rows"] = True
            write_card(graph, work, results)
            return {"results": results}

        scored = {
            entry.label: [Content(part) if part.kind.has_digest else part for part in nodes.values()]
            for entry, nodes in parts.items()
        }
        inputs: dict[str, Any] = {recipe.result_asset: graph.node(recipe.result_asset), "predictions": scored}
        inputs |= {"training_rows": trained_on} if trained_on else {}
        if any(entry.metric in MATH_VERIFY_RULES for entry in parts):
            inputs["libraries"] = {"math-verify": version("math-verify")}
        scoring = {entry.label: _scoring(graph, entry, functions[entry], parts[entry]) for entry in parts}
        if scoring := {label: method for label, method in scoring.items() if method}:
            inputs["scoring"] = scoring
        judged = [nodes["verdicts"] for nodes in parts.values() if "verdicts" in nodes]
        return self.new_node(graph, build, inputs, requests=partial(_requests, judged) if judged else None)

    def checks(self, recipe: Recipe) -> dict[str, str | None]:
        return dict(
            check for entry in recipe.evaluation for check in scores.check_descriptions(entry).items()
        )

    def check_results(self, recipe: Recipe, metrics: EvaluationMetrics) -> Iterator[CheckResult]:
        return (
            CheckResult(*check) for check in scores.threshold_checks(recipe.evaluation, metrics["results"])
        )

    def metadata(self, graph: Nodes, result: Result) -> dict[str, Any]:
        shown: dict[str, Any] = {"scores": Shown("md", markdown(scores.table(result.metrics["results"])))}
        for label, figures in result.metrics["results"].items():
            name, score = next(iter(figures["scores"].items()))
            shown |= {f"{label} {name} ({side})": float(score[side]["value"]) for side in scores.SIDES}
        shown |= {
            title: Shown("md", markdown(rows))
            for title, rows in scores.label_tables(result.metrics["results"])
        }
        return shown | _answers_shown(graph, result)

    def summary(self, graph: Nodes, result: Result, built: bool) -> str:
        results = result.metrics["results"]
        details = [f"{title}\n{aligned(rows[: _SHOWN + 1])}" for title, rows in scores.label_tables(results)]
        return "\n\n".join([aligned(scores.table(results)), *details])


def _scoring(
    graph: Nodes, entry: schema.Evaluation, function: Reward | None, parts: dict[str, Node]
) -> list[Any]:
    """Identifies how an entry is scored, where its questions' settings do not."""
    if function:
        return [entry.function, hash_value(function.code)]
    if entry.metric == "judge":
        return [entry.metric, parts["verdicts"].inputs["judge"], entry.criteria]
    if entry.metric == "environment":
        inputs = EvaluationRollouts(graph, entry).inputs
        return [entry.metric, *(value for key, value in inputs.items() if key != "max_new_tokens")]
    return [entry.metric] if entry.metric == "rouge_l" else []


def _requests(judged: list[Node]) -> int | None:
    counts = [node.requests() for node in judged if node.requests and not node.stored()]
    return None if None in counts else sum(filter(None, counts))


def _score(
    entry: schema.Evaluation,
    nodes: dict[str, Node],
    function: Reward | None,
    output: OutputSpec | None,
    work: Work,
) -> Any:
    parts, folder = {name: work.result(node) for name, node in nodes.items()}, work.folder
    if entry.task:
        for side, result in parts.items():
            shutil.copyfile(result.path / PREDICTIONS, folder / f"{entry.label}.{side}.jsonl")
        return scores.harness_summary({side: result.metrics for side, result in parts.items()})
    rows = json_lines(parts["questions"].path / QUESTIONS)
    for row in rows:
        asks = row.pop("asks")
        if entry.metric == "loss":
            row["targets"] = sum(sum(mask[1:]) for _, mask in asks["segments"])
        if entry.metric == "preference":
            row["targets"] = [sum(mask[1:]) for _, mask in asks["segments"]]
    for side in scores.SIDES:
        for row, prediction in zip(rows, json_lines(parts[side].path / PREDICTIONS), strict=True):
            row[side] = scores.score_prediction(entry.metric, row, prediction, function)
    scores.add_details(entry.metric, rows, output)
    if entry.metric == "preference":
        for row in rows:
            scores.rank_by_reward(row)
    tallies = {}
    if entry.metric == "judge":
        for row, given in zip(rows, json_lines(parts["verdicts"].path / verdicts.VERDICTS), strict=True):
            judging.award(row, given)
        tallies["counts"] = judging.counts(rows)
    (folder / f"{entry.label}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return scores.summary(entry.metric, rows) | tallies


def _answers_shown(graph: Nodes, result: Result) -> dict[str, Shown]:
    resolved, asset = graph.resolved, graph.resolved.recipe.result_asset
    store, model = resolved.store, result.manifest["inputs"][asset]
    ours, shown = StoredEvaluation(store, result, store.result_path(asset, model)), {}
    others = [
        record["fingerprint"]
        for record in all_builds(store)
        if (record["recipe"], record["asset"]) == (resolved.name, "evaluation")
        and record["inputs"].get(asset) != model
    ]
    earlier = store.find("evaluation", others[-1]) if others else None
    previous = earlier and StoredEvaluation(store, earlier)
    for label in ours.labels:
        review = ours.review(label, None, _SHOWN)
        shown[f"{label}: worst"] = review_text.markdown(review["worst"], review["score"], "base")
        reviews = {"base": review}
        if previous and label in previous.labels:
            reviews["previous model"] = ours.review(label, previous, _SHOWN)
        for other, compared in reviews.items():
            worse = review_text.markdown(compared["worse"], compared["score"], other)
            shown[f"{label}: worse than the {other}"] = f"{review_text.tally(compared['counts'])}\n\n{worse}"
    return {title: Shown("md", text) for title, text in shown.items()}
