"""What a user may call a trained model: a recipe, a tag, or the start of a fingerprint."""

import re
from contextlib import suppress

from lm_assets.assets.kinds import trained_assets
from lm_assets.errors import UserError
from lm_assets.recipe.loader import load_recipe, recipe_names
from lm_assets.store.outputs import current_outputs, output_path
from lm_assets.store.records import all_builds
from lm_assets.store.result import Result
from lm_assets.store.shared import SharedStore
from lm_assets.store.store import Store
from lm_assets.store.tags import current_tags

FINGERPRINT = re.compile("[0-9a-f]{6,32}", re.IGNORECASE)
_LISTED = 20


def find_model(store: Store, ref: str) -> Result:
    """Builds nothing, and needs no recipe file."""
    recipes, tags = recipe_models(store), current_tags(store)
    meanings = {f"the recipe `{ref}`": recipes[ref]} if ref in recipes else {}
    if ref in tags:
        meanings[f"the tag `{ref}`"] = (tags[ref].models[0]["asset"], tags[ref].models[0]["fingerprint"])
    if not meanings and FINGERPRINT.fullmatch(ref):
        starting = (own for own in stored_results(store, trained_assets()) if own[1].startswith(ref.lower()))
        meanings = {f"the {asset} {fingerprint}": (asset, fingerprint) for asset, fingerprint in starting}
    if not meanings:
        raise UserError(_unknown(store, ref, list(recipes), list(tags)))
    if len(set(meanings.values())) > 1:
        listed = " or ".join(
            meaning if own in meaning else f"{meaning} ({own[:12]})" for meaning, (_, own) in meanings.items()
        )
        raise UserError(f"`{ref}` could be {listed}. Name one by its fingerprint.")
    meaning, (asset, fingerprint) = meanings.popitem()
    if not (result := store.find(asset, fingerprint)):
        raise UserError(f"The model of {meaning} is missing or damaged; build its recipe again.")
    return result


def recipe_models(store: Store) -> dict[str, tuple[str, str]]:
    """The asset and fingerprint of each recipe's current model, also where its file has gone."""
    outputs, trained = current_outputs(store), trained_assets()
    found = {}
    for recipe in dict.fromkeys(recipe for recipe, asset in outputs if asset in trained):
        own = [asset for asset in trained if (recipe, asset) in outputs]
        asset = max(own, key=lambda asset: output_path(store, recipe, asset).lstat().st_mtime)
        if len(own) > 1:  # It has gained or lost its adapter.
            with suppress(UserError):
                asset = load_recipe(store.project, recipe).result_asset
        found[recipe] = (asset, outputs[recipe, asset])
    return found


def recipes_of(store: Store, fingerprint: str) -> list[str]:
    """Those that have given this result in this project folder, the latest first."""
    own = [(r["time"], r["recipe"]) for r in all_builds(store) if r["fingerprint"] == fingerprint]
    return list(dict.fromkeys(recipe for _, recipe in sorted(own, reverse=True)))


def stored_results(store: Store, assets: list[str]) -> list[tuple[str, str]]:
    """The asset and fingerprint of each, on this machine or in the team's storage."""
    found = {entry for asset in assets for entry in store.stored(asset)}
    if isinstance(store, SharedStore):
        found |= {entry for asset in assets for entry in store.shared(asset)}
    return sorted(found)


def _unknown(store: Store, ref: str, recipes: list[str], tags: list[str]) -> str:
    if ref in recipe_names(store.project):
        fault = f"`{ref}` has not been built; run `lm-assets build --recipe {ref}`."
    else:
        fault = f"`{ref}` is no trained recipe, no tag, and not the first 6 or more digits of a stored model."
    known = [
        f"{label}: {', '.join(names[:_LISTED])}{', ...' if names[_LISTED:] else ''}."
        for label, names in (("Recipes with a model", recipes), ("Tags", tags))
        if names
    ]
    return " ".join([fault, *known])
