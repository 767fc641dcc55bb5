"""What judges a model in training besides its data: the rewards of `grpo`, and the teacher of `distill`."""

import heapq
from dataclasses import replace
from operator import itemgetter
from typing import Any

from lm_assets.assets.base.answering_model import AnsweringModel, borrowed_assets
from lm_assets.engine.kind import Shown
from lm_assets.engine.node import Nodes
from lm_assets.engine.resolve.recipe import ResolvedRecipe
from lm_assets.recipe.schema import Objective
from lm_assets.recipe.schema.named_model import model_label
from lm_assets.store.hashing import hash_value
from lm_assets.store.result import SAMPLES, Result
from lm_assets.training.rollouts.sample_log import read_samples

_KEY = "objective.teacher"
_SHOWN = 5


def without_files(objective: Objective) -> Objective:
    """As it goes into a fingerprint, which has the content of those files among its inputs."""
    return replace(
        objective, teacher=None, rewards=tuple(own.rpartition(":")[2] for own in objective.rewards)
    )


def teaching_assets(resolved: ResolvedRecipe) -> list[str]:
    """For a kind's `borrows`, where the teacher is another recipe's result."""
    return borrowed_assets(resolved, resolved.recipe.objective.teacher)


def feedback_inputs(graph: Nodes) -> dict[str, Any]:
    inputs: dict[str, Any] = {}
    if rewards := graph.resolved.rewards:
        inputs["rewards"] = [reward.code and hash_value(reward.code) for reward in rewards]
    if teacher := graph.resolved.recipe.objective.teacher:
        inputs["teacher"] = AnsweringModel(graph, _KEY, teacher).weights
    return inputs


def teacher_name(objective: Objective) -> dict[str, str]:
    return {"teacher": model_label(objective.teacher)} if objective.teacher else {}


def sample_metadata(result: Result) -> dict[str, Shown]:
    if SAMPLES not in result.manifest["files"]:
        return {}
    shown = {}
    for end, pick in (("best", heapq.nlargest), ("worst", heapq.nsmallest)):
        picked = pick(_SHOWN, read_samples(result.path), key=itemgetter("reward"))
        shown[f"{end}_samples"] = Shown(
            "json", [{k: v for k, v in own.items() if k != "answer_ids"} for own in picked]
        )
    return shown
