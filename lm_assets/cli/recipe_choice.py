"""The recipe that `plan` and `inspect` read."""

from lm_assets.assets.kinds import open_graph
from lm_assets.cli.terminal import warn
from lm_assets.engine.graph import Graph
from lm_assets.errors import UserError
from lm_assets.registry.opening import open_project
from lm_assets.registry.references import recipe_behind
from lm_assets.registry.variants import variants_of


def chosen_graph(ref: str, settings: list[str]) -> Graph:
    store = open_project()
    if (recipe := recipe_behind(store, ref)) != ref:
        warn(f"`{ref}` was trained by `{recipe}`. This is that recipe as it is now.")
    first, *others = variants_of(store, recipe, settings) if settings else [recipe]
    if others:
        example = variants_of(store, recipe, [])[0]
        raise UserError(f"--set: `{recipe}` is a sweep; name one of its variants, such as `{example}`.")
    return open_graph(store, first)
