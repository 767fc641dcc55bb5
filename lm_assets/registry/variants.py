"""Names and keeps the variants that `--set` makes. They are named as a sweep's are."""

from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from lm_assets.recipe import overrides, sweeps
from lm_assets.recipe.lineage import lineage
from lm_assets.recipe.loader import load_recipe, recipe_names, swept_values, variant_names
from lm_assets.recipe.overrides import Overrides
from lm_assets.store.hashing import hash_value
from lm_assets.store.outputs import current_outputs, output_path
from lm_assets.store.store import Store
from lm_assets.store.tags import current_tags
from lm_assets.store.versioned_json import write_document

_NAME_LENGTH = 80


def variants_of(store: Store, recipe: str, assignments: list[str]) -> list[str]:
    """What building `recipe` means: itself, or a sweep's variants, each with these keys set.

    A key that is set takes the place of a swept one. New variants are checked, and not yet saved.
    """
    project, values = store.project, overrides.parse(assignments)
    names, saved = recipe_names(project), overrides.saved_overrides(project)
    if not values or not (recipe in names or recipe in saved):
        load_recipe(project, recipe)
        return variant_names(project, recipe) or [recipe]
    file = (names[recipe] or recipe) if recipe in names else saved[recipe].recipe
    swept = {name: Overrides(file, keys) for name, keys in swept_values(project, file).items()}
    known = set_variants(store) | swept
    starts = [known[recipe]] if recipe in known else [*swept.values()] or [Overrides(file, {})]
    taken = {*names, *saved, *current_tags(store), *(name for name, _ in current_outputs(store))}
    variants = []
    for wanted in (Overrides(file, start.values | values) for start in starts):
        if not (name := next((name for name in known if known[name].public == wanted.public), None)):
            known[name := _name(wanted.public, taken | known.keys())] = wanted
        if name not in names:
            overrides.unsaved[project, name] = wanted
        lineage(project, name)
        variants.append(name)
    return list(dict.fromkeys(variants))


def save_variant(store: Store, name: str) -> None:
    """Stores a variant of `--set`, so that later commands know its name."""
    if wanted := overrides.unsaved.get((store.project, name)):
        write_document(overrides.overrides_path(store.project, name), asdict(wanted.public))


def set_variants(store: Store) -> dict[str, Overrides]:
    """The variants that `--set` has made, except those whose name a recipe has taken since."""
    names, saved = recipe_names(store.project), overrides.saved_overrides(store.project)
    return {name: variant for name, variant in saved.items() if name not in names}


def forget_variant(store: Store, name: str) -> None:
    """Its links go. Whatever else the user has put beside them stays."""
    folder = output_path(store, name, "")
    for link in filter(Path.is_symlink, list(folder.glob("*"))):
        link.unlink()
    with suppress(OSError):
        folder.rmdir()
    overrides.unsaved.pop((store.project, name), None)
    overrides.overrides_path(store.project, name).unlink(missing_ok=True)


def _name(wanted: Overrides, taken: set[str]) -> str:
    """A URL may hold a password, so it stays out of the name."""
    values = {key: ["url" if "://" in str(value) else value] for key, value in wanted.values.items()}
    (name,) = sweeps.variants(wanted.recipe, values)
    if len(name) > _NAME_LENGTH or name.lower() in map(str.lower, taken):
        return f"{name[:_NAME_LENGTH].rstrip('.-')}-{hash_value(asdict(wanted))[:6]}"
    return name
