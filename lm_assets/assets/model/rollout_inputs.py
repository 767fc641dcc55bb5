"""What a rollout's rewards depend on, for the nodes that train on them or evaluate by them."""

from dataclasses import replace
from typing import Any

from lm_assets.assets.base.answering_model import AnsweringModel
from lm_assets.engine.node import Node, Nodes
from lm_assets.errors import UserError
from lm_assets.recipe.schema import Objective
from lm_assets.recipe.schema.agent import AgentKeys
from lm_assets.store.hashing import hash_value


def without_places(objective: Objective) -> Objective:
    """The objective as a fingerprint's settings have it. Files and models are inputs, by their content.

    A sampler's address is left out, so a run carries on when its server moves.
    """
    return replace(
        objective,
        teacher=None,
        judge=None,
        rewards=tuple(name.rpartition(":")[2] for name in objective.rewards),
        sampler=objective.sampler and {"name": objective.sampler["name"]},
        **AgentKeys(max_turns=objective.max_turns).agent_keys,
    )


def reward_inputs(graph: Nodes) -> dict[str, Any]:
    """The source of the objective's reward functions, and its judge."""
    resolved, judge = graph.resolved, graph.resolved.recipe.objective.judge
    inputs: dict[str, Any] = {}
    if resolved.rewards:
        inputs["rewards"] = [reward.code and hash_value(reward.code) for reward in resolved.rewards]
    if judge and resolved.has_images:
        raise UserError("objective.judge: reads only text, and the rows have images; use another reward.")
    return inputs | ({"judge": AnsweringModel(graph, "objective.judge", judge).input} if judge else {})


def local_judge(inputs: dict[str, Any]) -> Node | None:
    return judge if isinstance(judge := inputs.get("judge"), Node) else None
