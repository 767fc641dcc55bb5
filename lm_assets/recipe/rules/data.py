"""Rules for `data`."""

from collections.abc import Iterator

from lm_assets.recipe.rules import source as source_rules
from lm_assets.recipe.rules.faults import Fault, Need
from lm_assets.recipe.schema import Recipe


def impossible(recipe: Recipe) -> Iterator[Fault]:
    data = recipe.data
    held_out = data.validation if isinstance(data.validation, tuple) else ()
    if not isinstance(data.validation, tuple) and (
        data.validation < 0 or (isinstance(data.validation, float) and data.validation >= 1)
    ):
        yield "data.validation", "must be a share below 1, a whole number of rows, or a list of sources"
    if data.min_tokens and data.max_tokens and data.min_tokens > data.max_tokens:
        yield "data.min_tokens", "is above `data.max_tokens`; lower it"
    for key, sources in (("sources", data.sources), ("validation", held_out), ("exclude", data.exclude)):
        for index, source in enumerate(sources):
            for name, problem in source_rules.impossible(source, trained=key == "sources"):
                yield f"data.{key}.{index}.{name}", problem


def needs(recipe: Recipe) -> Iterator[Need]:
    data = recipe.data
    yield "data.min_window", data.packing == "windows", "`data.packing: windows`"
    yield "data.attention", data.packing == "blocks", "`data.packing: blocks`"
