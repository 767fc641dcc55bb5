"""Rules for one source."""

import re
from collections.abc import Iterator

from lm_assets.recipe.rules import Fault, agent, named_model
from lm_assets.recipe.schema import Columns, Source
from lm_assets.recipe.schema.answers import Answers

_AROUND_A_PROMPT = {"prompt", "input", "history"}
_HELD_OUT = "set an evaluation's `limit`, or give `data.validation` a share or a row count"


def impossible(
    source: Source, trained: bool, prompts: bool = False, teachable: bool = False
) -> Iterator[Fault]:
    if not source.path.strip():
        yield "path", "is required; give a file, folder or glob, or name a `dataset`"
    elif source.dataset and source.dataset != source.path:
        yield "dataset", "cannot be combined with `path`; keep one"
    for key in ("config", "split", "revision"):
        if getattr(source, key) and not source.dataset:
            yield key, "applies only to a `dataset`; write that in place of `path`, or remove the key"
    if source.dataset and isinstance(source.documents, bool):
        yield "documents", "applies only to a `path`; remove it"
    if source.split and "[" in source.split:
        unsliced = re.sub(r"\[[^]]*]?", "", source.split)
        advice = "set `data.limit` for the first rows, or `weight` for a share" if trained else _HELD_OUT
        yield "split", f"cannot be a slice; write `{unsliced}`, and {advice}"
    if source.weight != 1 and not trained:
        yield "weight", "applies only to `data.sources`; remove it"
    if source.encoding:
        try:
            "a".encode(source.encoding)
        except LookupError:
            yield "encoding", f"`{source.encoding}` is not an encoding; try `cp1252` or `utf-8`"
    if source.columns and source.format:
        yield "format", "cannot be combined with `columns`; keep one"
    if source.columns:
        yield from _columns(source.columns, prompts)
    if source.answered_by is None:
        if source.answers != Answers():
            yield "answers", "needs a teacher; name one in `answered_by`, or remove the key"
    elif not teachable:
        yield "answered_by", "applies only to `data.sources` and `data.validation`; remove it"
    else:
        yield from named_model.impossible("answered_by", source.answered_by)
        yield from ((f"answers.{key}", problem) for key, problem in agent.idle_limits(source.answers))
        if source.answers.sampler and isinstance(source.answered_by, dict) and "url" in source.answered_by:
            yield "answers.sampler", "has no effect here: `answered_by` is a server already. Remove the key"
    if source.answers.samples > 1 and source.answers.temperature == 0:
        yield "answers.samples", "would all be the same at a temperature of 0; raise `answers.temperature`"


def _columns(columns: Columns, prompts: bool) -> Iterator[Fault]:
    named, pair = columns.roles.keys() - {"label", "image"}, {"prompt", "completion"}
    if columns.image and columns.text:
        yield "columns.image", "cannot be combined with `text`; name a caption as the `completion`"
    if columns.image and columns.completion:  # The image may be all of the prompt.
        named = named if columns.messages else named | {"prompt"}
    optional, sides = {"system", "tools", "reasoning"}, {"chosen", "rejected"}
    if prompts and named - optional in ({"messages", "completion"}, {"prompt"}, {"prompt", "input"}):
        return
    if named & sides:
        asked = named - sides - optional
        if not (sides <= named and (asked <= {"messages"} or {"prompt"} <= asked <= _AROUND_A_PROMPT)):
            yield "columns", "must name both `chosen` and `rejected`, alone or with `prompt` or `messages`"
    elif not (
        named == {"text"}
        or named <= {"messages", *optional}
        or pair <= named <= {*pair, *optional, "input", "history"}
    ):
        yield "columns", "must name `text` alone, `prompt` and `completion`, or `messages`"
