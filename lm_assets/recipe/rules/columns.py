"""Rules for a source's `columns`."""

from collections.abc import Iterator

from lm_assets.recipe.rules.faults import Fault
from lm_assets.recipe.schema import Columns


def impossible(columns: Columns) -> Iterator[Fault]:
    named = {key for key, value in vars(columns).items() if value}
    pair = {"prompt", "completion"}
    if not (
        named == {"text"}
        or {"messages"} <= named <= {"messages", "tools", "system"}
        or pair <= named <= pair | {"input", "system", "history"}
    ):
        yield "columns", "must name `text` alone, `prompt` and `completion`, or `messages`"
