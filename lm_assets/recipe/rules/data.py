"""Rules for `data`."""

import json
import posixpath
import re
from collections.abc import Iterator
from datetime import date

from lm_assets.recipe.rules import Fault, Need
from lm_assets.recipe.rules import source as source_rules
from lm_assets.recipe.schema import Data, Evaluation, Recipe, Source

_GIVEN = ("messages", "tools", "documents", "add_generation_prompt", "bos_token", "eos_token")


def impossible(recipe: Recipe) -> Iterator[Fault]:
    data = recipe.data
    if isinstance(data.validation, int | float) and (
        data.validation < 0 or (isinstance(data.validation, float) and data.validation >= 1)
    ):
        yield "data.validation", "must be a share below 1, a whole number of rows, or a list of sources"
    yield from _template_faults(data)
    if data.min_tokens and data.max_tokens and data.min_tokens > data.max_tokens:
        yield "data.min_tokens", "is above `data.max_tokens`; lower it"
    for name in (name for name in data.leave_out if not re.fullmatch("row-[0-9a-f]{16}", name)):
        yield "data.leave_out", f"`{name}` is no row's id; copy one from `lm-assets suspects` or `why`"
    for key, source in data.listed.items():
        read = not key.startswith("data.exclude")
        prompts = read and (recipe.objective.samples or bool(source.answered_by))
        faults = source_rules.impossible(source, key.startswith("data.sources"), prompts, teachable=read)
        yield from ((f"{key}.{name}", problem) for name, problem in faults)
    for key, source in data.taught.items():
        if recipe.objective.rows != "answers":
            yield f"{key}.answered_by", "needs an objective that learns the data's answers, such as `sft`"
        several = source.answers.samples > 1 and source.answers.keep == "all"
        if several and data.split_by == "row" and _draws_validation(data):
            advice = "set `data.split_by: prompt`"
            yield f"{key}.answers.samples", f"would put one prompt on both sides of the split; {advice}"


def scores_training_rows(recipe: Recipe, entry: Evaluation) -> bool:
    """Whether an evaluation names just what `data.sources` lists, and so scores trained rows on purpose."""
    if not entry.source:
        return False
    scored = _place(entry.source, None)
    listed = {key: _place(source, "train") for key, source in recipe.data.listed.items()}
    keys = [key for key, place in listed.items() if place == scored]
    return bool(keys) and all(key.startswith("data.sources.") for key in keys)


def _place(source: Source, usual_split: str | None) -> tuple[str | None, ...]:
    """What a source names, however its path is written. A dataset is named together with its split."""
    path = posixpath.normpath(source.path.strip().replace("\\", "/"))
    split = (source.split or usual_split) if source.dataset else "train"
    return path, source.sheet, source.config, split


def _draws_validation(data: Data) -> bool:
    return bool(data.validation) and not isinstance(data.validation, tuple)


def _template_faults(data: Data) -> Iterator[Fault]:
    for name, value in (data.template_variables or {}).items():
        key = f"data.template_variables.{name}"
        if not (name.isascii() and name.isidentifier()):
            yield key, "is no name for a variable; use letters, digits and _"
        elif name in _GIVEN:
            yield key, "is given to the template by the rows or the tokenizer; remove it"
        try:
            json.dumps(value, allow_nan=False)
        except (TypeError, ValueError):
            yield key, "is not text, a number or a list of such; put it in quotes"
    try:
        date.fromisoformat(data.template_date or "2000-01-01")
    except ValueError:
        yield "data.template_date", "must be a day, written as '2025-01-31'"
    if data.system is not None and not data.system.strip():
        yield "data.system", "is empty; write a message, or remove the key"


def needs(recipe: Recipe) -> Iterator[Need]:
    data = recipe.data
    holds_out = bool(data.validation) or any(entry.source for entry in recipe.evaluation)
    yield "data.split_by", holds_out, "`data.validation`, or an evaluation with a `source`"
    yield "data.min_window", data.packing == "windows", "`data.packing: windows`"
    yield "data.attention", data.packing == "blocks", "`data.packing: blocks`"
    for key, source in data.taught.items():
        answers = source.answers
        yield f"{key}.answers.min_reward", bool(answers.reward), "`answers.reward`"
        yield f"{key}.answers.keep", bool(answers.reward) and answers.samples > 1, "a `reward`, and `samples`"
