"""Rules for `objective`."""

from collections.abc import Iterator

from lm_assets.recipe.rules import Fault, Need, named_model
from lm_assets.recipe.schema import Recipe
from lm_assets.recipe.schema.objective import JUDGE

# Pairs and thumbs are conversations whose answers are the targets, and prompts have none.
_SUPERVISED_ONLY = ("data.train_on", "data.packing", "data.min_window", "data.attention")


def impossible(recipe: Recipe) -> Iterator[Fault]:
    objective = recipe.objective
    if objective.compares and objective.beta == 0:
        yield "objective.beta", f"must be above 0 for `{objective.type}`"
    if objective.type == "grpo" and not (objective.rewards or objective.environment):
        yield "objective.rewards", "is required for `grpo`; list rules such as `gsm8k`, or `file.py:function`"
    if JUDGE in objective.rewards and objective.judge is None:
        yield "objective.judge", "is required for the reward `judge`; name the model that grades the answers"
    elif objective.judge is not None:
        yield from named_model.impossible("objective.judge", objective.judge)
    if objective.type == "grpo" and objective.sampler:
        yield from _served_adapter(recipe)
    if len(set(objective.rewards)) < len(objective.rewards):
        yield "objective.rewards", "lists a reward twice; give it a weight in `objective.reward_weights`"
    if objective.reward_weights and len(objective.reward_weights) != len(objective.rewards):
        yield "objective.reward_weights", "must have one weight for each of `objective.rewards`"
    if objective.type == "distill" and not objective.teacher:
        yield "objective.teacher", "is required for `distill`; give a Hub id, a folder or `{recipe: NAME}`"
    elif objective.teacher:
        yield from named_model.impossible("objective.teacher", objective.teacher, servers=False)
    if objective.type == "distill" and (objective.beta or 0) > 1:
        yield "objective.beta", "must be from 0 to 1 for `distill`"
    if objective.samples and recipe.train.tokens:
        yield "train.tokens", "cannot count answers that are yet to be sampled; set `train.steps` or `epochs`"


def _served_adapter(recipe: Recipe) -> Iterator[Fault]:
    """vLLM is given each step's weights as a plain LoRA."""
    adapter = recipe.adapter
    if not adapter or adapter.type == "dora" or adapter.also_train or recipe.model.add_tokens:
        yield "objective.sampler", "needs a plain LoRA, with no `also_train` or `add_tokens`; remove the key"
    if recipe.train.sharding == "fsdp":
        yield "objective.sampler", "cannot be combined with `train.sharding: fsdp`; keep one"


def needs(recipe: Recipe) -> Iterator[Need]:
    objective = recipe.objective
    yield "objective.beta", objective.type != "sft", "another `objective.type`, such as `dpo`"
    yield "objective.gamma", objective.type == "simpo", "`objective.type: simpo`"
    for key in ("desirable_weight", "undesirable_weight"):
        yield f"objective.{key}", objective.type == "kto", "`objective.type: kto`"
    for key in (*_SUPERVISED_ONLY, "data.separator"):
        yield key, objective.rows == "answers", "`objective.type: sft`"
    yield "adapter.dropout", objective.type == "sft", "`objective.type: sft`"
    yield "adapter.eva.label_mask", not objective.samples, "an objective that learns the data's answers"
    for key, requirement in objective.idle_keys().items():
        yield f"objective.{key}", False, requirement
