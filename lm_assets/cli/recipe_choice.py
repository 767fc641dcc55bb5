"""The recipe that `plan` and `inspect` read."""

import sys
from pathlib import Path

from lm_assets.errors import UserError
from lm_assets.registry.opening import open_project
from lm_assets.registry.references import recipe_behind
from lm_assets.registry.variants import variants_of


def chosen_recipe(ref: str, settings: list[str]) -> str:
    store = open_project(Path.cwd())
    if (recipe := recipe_behind(store, ref)) != ref:
        print(f"`{ref}` was trained by `{recipe}`. This is that recipe as it is now.", file=sys.stderr)
    first, *others = variants_of(store, recipe, settings) if settings else [recipe]
    if others:
        example = variants_of(store, recipe, [])[0]
        raise UserError(f"--set: `{recipe}` is a sweep; name one of its variants, such as `{example}`.")
    return first
