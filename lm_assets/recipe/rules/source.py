"""Rules for one source."""

import re
from collections.abc import Iterator

from lm_assets.recipe.rules import columns
from lm_assets.recipe.rules.faults import Fault
from lm_assets.recipe.schema import Source

_HELD_OUT = "set an evaluation's `limit`, or give `data.validation` a share or a row count"


def impossible(source: Source, trained: bool, prompts: bool = False) -> Iterator[Fault]:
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
        whole = re.sub(r"\[[^]]*]?", "", source.split)
        advice = "set `data.limit` for the first rows, or `weight` for a share" if trained else _HELD_OUT
        yield "split", f"cannot be a slice; write `{whole}`, and {advice}"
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
        yield from columns.impossible(source.columns, prompts)
