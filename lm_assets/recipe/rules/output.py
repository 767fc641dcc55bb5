"""Rules for `output`."""

from collections import Counter
from collections.abc import Iterator

from lm_assets.recipe.rules import Fault
from lm_assets.recipe.schema import Recipe


def impossible(recipe: Recipe) -> Iterator[Fault]:
    if not (output := recipe.output):
        return
    if not (output.labels or output.schema or output.tool_calls):
        yield "output", "says nothing; give it `labels`, `schema` or `tool_calls`"
    if output.labels and output.schema:
        yield "output.schema", "cannot be combined with `labels`; keep one"
    if isinstance(output.labels, tuple):
        if "" in output.labels:
            yield "output.labels", "has an empty label; remove it"
        for label in [label for label, count in Counter(output.labels).items() if count > 1][:1]:
            yield "output.labels", f"lists `{label}` twice; remove one"
    for index, entry in enumerate(recipe.evaluation):
        if entry.cue and (output.labels or output.schema):
            yield f"evaluation.{index}.cue", "cannot be combined with `output`, which decides the whole reply"
