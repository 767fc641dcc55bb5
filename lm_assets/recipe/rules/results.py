"""Rules for `evaluation` and the exports."""

import re
from collections.abc import Iterator

from lm_assets.recipe.rules import Fault, named_model, source
from lm_assets.recipe.schema import Evaluation, Recipe


def impossible(recipe: Recipe) -> Iterator[Fault]:
    for index, entry in enumerate(recipe.evaluation):
        yield from ((f"evaluation.{index}.{key}", problem) for key, problem in _evaluation(entry, recipe))
    if recipe.hub and not re.fullmatch(r"[\w.-]+/[\w.-]+", recipe.hub.repo, re.ASCII):
        yield "hub.repo", "must be OWNER/NAME"
    if recipe.hub and recipe.hub.checkpoints and not recipe.train.keep_checkpoints:
        yield "hub.checkpoints", "needs `train.keep_checkpoints`; set that, or remove the key"


def _evaluation(entry: Evaluation, recipe: Recipe) -> Iterator[Fault]:
    choosing, judging = entry.metric == "multiple_choice", entry.metric == "judge"
    generating = entry.generates
    if ":" in entry.metric and not all(entry.metric.rpartition(":")):
        yield "metric", "must name both a file and a function, as in `scores.py:close`"
    if judging and entry.judge is None:
        yield "judge", "is required for `metric: judge`; name the model that compares the answers"
    if entry.judge is not None:
        yield from named_model.impossible("judge", entry.judge)
    if entry.task and (entry.source or entry.metric != "loss"):
        yield "task", "cannot be combined with `source` or `metric`; keep one"
    if not (entry.task or entry.source) and (choosing or not recipe.data.validation):
        yield "source", f"is required {'for multiple choice' if choosing else 'without `data.validation`'}"
    if entry.metric == "preference" and not (entry.source or recipe.objective.compares):
        yield "source", "is required for `preference`, unless `objective.type` learns from preferences"
    playing = entry.metric == "environment"
    if playing and not (entry.environment or recipe.objective.has_tools):
        yield "environment", "is required for `metric: environment`, unless `objective` has one"
    elif playing and entry.tools and not entry.environment:
        yield "tools", "needs an `environment` to score the rollouts; name one, or remove the key"
    if playing and not (entry.source or recipe.objective.samples):
        yield "source", "is required for `metric: environment`, unless the objective is `grpo`"
    if entry.sampler and recipe.output and not playing:
        yield "sampler", "cannot hold answers to `output`; remove the key"
    if entry.source:
        faults = source.impossible(entry.source, trained=False, prompts=entry.reads_prompts)
        yield from ((f"source.{key}", problem) for key, problem in faults)
    for key, met, requirement in (
        ("shots", entry.task, "a `task`"),
        ("chat_template", entry.task, "a `task`"),
        ("prompt", generating or choosing, "a `metric` that asks questions"),
        ("cue", generating and not playing, "a `metric` that generates one answer"),
        ("sampler", generating, "a `metric` that generates answers"),
        *((key, playing, "`metric: environment`") for key in entry.agent_keys),
        ("max_new_tokens", generating, "a `metric` that generates answers"),
        *((key, judging, "`metric: judge`") for key in ("judge", "criteria", "judge_max_tokens")),
        ("choices", choosing, "`metric: multiple_choice`"),
    ):
        if getattr(entry, key) != getattr(Evaluation, key) and not met:
            yield key, f"has no effect here: it needs {requirement}. Set that, or remove the key"
    if entry.prompt and "{question}" not in entry.prompt:
        yield "prompt", "lacks `{question}`; put that where the question goes"
    is_share = entry.metric not in ("loss", "environment") and not entry.function
    for key in ("at_least", "at_most") if is_share else ():
        if not 0 <= (getattr(entry, key) or 0) <= 1:
            yield key, "is a score from 0 to 1; write it as 0.6 or 60%"
    if [other.label for other in recipe.evaluation].count(entry.label) > 1:
        yield "name", f"two entries are called `{entry.label}`; give each a `name` of its own"
