"""Rules for a source's `columns`."""

from collections.abc import Iterator

from lm_assets.recipe.rules.faults import Fault
from lm_assets.recipe.schema import Columns


def impossible(columns: Columns) -> Iterator[Fault]:
    named, pair = columns.roles.keys() - {"label"}, {"prompt", "completion"}
    optional = {"system", "tools", "reasoning"}
    if not (
        named == {"text"}
        or named <= {"messages", *optional}
        or pair <= named <= {*pair, *optional, "input", "history"}
    ):
        yield "columns", "must name `text` alone, `prompt` and `completion`, or `messages`"
