"""Rules for a source's `columns`."""

from collections.abc import Iterator

from lm_assets.recipe.rules.faults import Fault
from lm_assets.recipe.schema import Columns

_AROUND_A_PROMPT = {"prompt", "input", "history"}


def impossible(columns: Columns, prompts: bool) -> Iterator[Fault]:
    named, pair = columns.roles.keys() - {"label"}, {"prompt", "completion"}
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
