"""Rules for one source."""

from collections.abc import Iterator

from lm_assets.recipe.rules import columns
from lm_assets.recipe.rules.faults import Fault
from lm_assets.recipe.schema import Source


def impossible(source: Source, trained: bool) -> Iterator[Fault]:
    if not source.path.strip():
        yield "path", "is empty; give a file, folder or glob"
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
        yield from columns.impossible(source.columns)
