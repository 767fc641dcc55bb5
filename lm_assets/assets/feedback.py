"""What judges a model in training besides its data: the rewards of `grpo`, and the teacher of `distill`."""

import heapq
from dataclasses import replace
from operator import itemgetter
from typing import Any

from lm_assets.assets.base_weights import BaseWeights
from lm_assets.assets.merged_model import plain_model
from lm_assets.engine.kind import Nodes, Shown
from lm_assets.engine.model_files import ModelFiles
from lm_assets.engine.resolved import ResolvedRecipe
from lm_assets.errors import UserError
from lm_assets.evaluation.rewards import Reward
from lm_assets.recipe.lineage import lineage
from lm_assets.recipe.schema import Objective
from lm_assets.store.hashing import hash_value
from lm_assets.store.result import SAMPLES, Result
from lm_assets.training.sample_log import read_samples

_KEY = "objective.teacher"
_SHOWN = 5


def without_files(objective: Objective) -> Objective:
    """As it goes into a fingerprint, which has the content of those files among its inputs."""
    return replace(
        objective, teacher=None, rewards=tuple(own.rpartition(":")[2] for own in objective.rewards)
    )


def rewards(resolved: ResolvedRecipe) -> list[Reward]:
    return [Reward.named(resolved.store.project, name) for name in resolved.recipe.objective.rewards]


def teaching_asset(resolved: ResolvedRecipe) -> str | None:
    """Where the teacher is another recipe's result."""
    name = resolved.recipe.objective.teacher_recipe
    return name and f"{name}/{plain_model(lineage(resolved.store.project, name))}"


def feedback_inputs(graph: Nodes, scoring: list[Reward]) -> dict[str, Any]:
    resolved, teacher = graph.resolved, graph.resolved.recipe.objective.teacher
    inputs: dict[str, Any] = (
        {"rewards": [own.code and hash_value(own.code) for own in scoring]} if scoring else {}
    )
    if asset := teaching_asset(resolved):
        inputs["teacher"] = graph.node(asset)
    elif isinstance(teacher, str):
        files = ModelFiles(resolved.store, _KEY, teacher, None, resolved.model.trust_remote_code)
        if files.local and (files.local / "adapter_config.json").exists():
            raise UserError(f"{_KEY}: {teacher} holds an adapter; use `{{recipe: NAME}}`, or a merged model.")
        if files.config and not any(
            name.startswith(("tokenizer", "vocab")) for name in files.description["files"]
        ):
            raise UserError(f"{_KEY}: {teacher} has no tokenizer to compare with the student's; add its own.")
        # It is stored as that model would be as a base, and so only once.
        inputs["teacher"] = replace(BaseWeights().pretrained(graph, files), settings={}, hidden=True)
    return inputs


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
