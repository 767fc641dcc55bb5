"""evaluation: the trained model's scores beside the base's, with every prediction."""

import json
import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lm_assets.errors import UserError
from lm_assets.evaluation import scores
from lm_assets.recipe.schema import Evaluation
from lm_assets.stages import predictions, questions
from lm_assets.stages.card import write_card
from lm_assets.stages.node import Node, Work
from lm_assets.store.result import Result
from lm_assets.training.job import PREDICTIONS, QUESTIONS

if TYPE_CHECKING:
    from lm_assets.stages.graph import Graph


def node(graph: "Graph") -> Node:
    parts: dict[Evaluation, dict[str, Node]] = {}
    for entry in graph.recipe.evaluations:
        asked = None if entry.task else questions.node(graph, entry)
        parts[entry] = {side: predictions.node(graph, entry, side, asked) for side in scores.SIDES}
        parts[entry] |= {"questions": asked} if asked else {}
    trained = graph.node(graph.recipe.result_asset)

    def build(work: Work) -> dict[str, Any]:
        results = {
            entry.label: _score(entry, {name: work.result(part) for name, part in own.items()}, work.folder)
            for entry, own in parts.items()
        }
        write_card(graph, work, results)
        return {"results": results}

    inputs: dict[str, Any] = {trained.asset: trained.fingerprint}
    inputs["predictions"] = {e.label: [part.fingerprint for part in own.values()] for e, own in parts.items()}
    needs = [part for own in parts.values() for part in own.values()]
    return Node(graph.name, "evaluation", 1, {}, inputs, build, needs)


def guarded(graph: "Graph", export: Node) -> Node:
    """The export, held back by the recipe's thresholds. They are in no fingerprint."""
    if not graph.recipe.has_thresholds:
        return export
    scored = graph.node("evaluation")

    def gate(result: Callable[[Node], Result]) -> None:
        verdicts = scores.verdicts(graph.recipe.evaluations, result(scored).metrics["results"])
        if reasons := [verdict.reason for verdict in verdicts if not verdict.passed]:
            raise UserError(
                f"{export.label} is held back by its thresholds ({'; '.join(reasons)}). "
                "Train a better model, or change them under `evaluation`."
            )

    return replace(export, needs=[*export.needs, scored], gate=gate)


def _score(entry: Evaluation, parts: dict[str, Result], folder: Path) -> dict[str, Any]:
    if entry.task:
        for side, result in parts.items():
            shutil.copyfile(result.path / PREDICTIONS, folder / f"{entry.label}.{side}.jsonl")
        return scores.harness_summary({side: result.metrics for side, result in parts.items()})
    rows = _lines(parts["questions"].path / QUESTIONS)
    for row in rows:
        asks = row.pop("asks")
        if entry.metric == "loss":
            row["targets"] = sum(sum(mask[1:]) for _, mask in asks["segments"])
    for side in scores.SIDES:
        for row, prediction in zip(rows, _lines(parts[side].path / PREDICTIONS), strict=True):
            row[side] = scores.judged(entry.metric, row, prediction)
    (folder / f"{entry.label}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return scores.summary(entry.metric, rows)


def _lines(path: Path) -> list[dict[str, Any]]:
    with path.open() as lines:
        return list(map(json.loads, lines))
