"""What a user may call a trained model: a recipe, a sweep's winner, a tag, or the start of a fingerprint."""

import re
from contextlib import suppress
from operator import itemgetter

from lm_assets.assets.kinds import open_graph, trained_assets
from lm_assets.assets.sweep.pausing import model_of
from lm_assets.assets.sweep.winners import current_winner, plain_name
from lm_assets.engine.node import Pending
from lm_assets.engine.resolve.recipe import ResolvedRecipe
from lm_assets.errors import UserError
from lm_assets.recipe.loader import (
    all_recipes,
    is_built_in,
    load_recipe,
    recipe_names,
    sweep_won_by,
    variant_names,
)
from lm_assets.recipe.sweeps import WINNER
from lm_assets.store.outputs import current_output, current_outputs, output_path
from lm_assets.store.records import History
from lm_assets.store.result import Result
from lm_assets.store.store import Store
from lm_assets.store.tags import current_tags

FINGERPRINT = re.compile("[0-9a-f]{6,32}", re.IGNORECASE)
_LISTED = 20


def is_prefix(text: str, fingerprint: str) -> bool:
    """Whether the text is the fingerprint's first 6 or more digits."""
    return bool(FINGERPRINT.fullmatch(text)) and fingerprint.startswith(text.lower())


def find_model(store: Store, ref: str) -> Result:
    """Builds nothing, and needs no recipe file."""
    recipes, tags = recipe_models(store), current_tags(store)
    meanings = {f"the recipe `{ref}`": recipes[ref]} if ref in recipes else {}
    if not (meanings or ref in tags) and (winner := current_winner(store, ref)):
        meanings[f"the variant `{winner['recipe']}`"] = (winner["asset"], winner["fingerprint"])
    if ref in tags:
        meanings[f"the tag `{ref}`"] = (tags[ref].models[0]["asset"], tags[ref].models[0]["fingerprint"])
    if not meanings and FINGERPRINT.fullmatch(ref):
        stored = (entry for asset in trained_assets() for entry in store.everywhere(asset))
        meanings = {f"the {asset} {key}": (asset, key) for asset, key in stored if is_prefix(ref, key)}
    if not meanings:
        raise UserError(_unknown(store, ref, list(recipes), list(tags)))
    if len(set(meanings.values())) > 1:
        listed = " or ".join(
            name if key in name else f"{name} ({key[:12]})" for name, (_, key) in meanings.items()
        )
        raise UserError(f"`{ref}` could be {listed}. Name one by its fingerprint.")
    meaning, (asset, fingerprint) = meanings.popitem()
    if not (result := store.find(asset, fingerprint)):
        raise UserError(f"The model of {meaning} is missing or damaged; build its recipe again.")
    return result


def recipe_models(store: Store) -> dict[str, tuple[str, str]]:
    """The asset and fingerprint of each recipe's current model, also where its file has gone."""
    outputs, trained = current_outputs(store), trained_assets()
    models = {}
    for recipe in dict.fromkeys(recipe for recipe, asset in outputs if asset in trained):
        assets = [asset for asset in trained if (recipe, asset) in outputs]
        asset = max(assets, key=lambda asset: output_path(store, recipe, asset).lstat().st_mtime)
        if len(assets) > 1:  # It has gained or lost its adapter.
            with suppress(UserError):
                asset = load_recipe(store.project, recipe).result_asset
        models[recipe] = (asset, outputs[recipe, asset])
    return models


def find_result(store: Store, ref: str, asset: str) -> Result:
    """A recipe's current output. For a tag or fingerprint: the model, its input, or its newest export."""
    if (ref, asset) in current_outputs(store) or ref in recipe_names(store.project):
        return current_output(store, ref, asset)
    model = find_model(store, ref)
    if asset == model.manifest["asset"]:
        return model
    made = sorted(store.derived({(model.manifest["asset"], model.fingerprint)}), key=itemgetter("created"))
    named = [model.manifest["inputs"].get(asset), *(m["fingerprint"] for m in made if m["asset"] == asset)]
    if not (named[-1] and (result := store.find(asset, named[-1]))):
        raise UserError(f"`{ref}` is a {model.manifest['asset']}, and no {asset} of it is stored.")
    return result


def names_a_stored_model(store: Store, ref: str, over_built_in: bool) -> bool:
    """Whether it is a tag, a fingerprint, or a recipe whose file has gone.

    With `over_built_in`, a deleted `default` means its model, and not the built-in recipe in its place.
    """
    project = store.project
    if not (over_built_in and is_built_in(project, ref)) and (
        ref in all_recipes(project) or sweep_won_by(project, ref)
    ):
        return False
    named = ref in recipe_models(store) or ref in current_tags(store) or current_winner(store, ref)
    return bool(named or FINGERPRINT.fullmatch(ref))


def recipe_giving(store: Store, model: Result, preferred: str | None = None) -> str | None:
    """A recipe that trained the model, and that still gives it."""
    for name in sorted(History(store).recipes_of(model.fingerprint), key=lambda name: name != preferred):
        # Resolving the built-in recipe in the place of a deleted `default` would ask the Hub about its model.
        if is_built_in(store.project, name) and not ResolvedRecipe(store, name).model_files.pin:
            continue
        with suppress(UserError, Pending):
            if model_of(open_graph(store, name)).fingerprint == model.fingerprint:
                return name
    return None


def recipe_behind(store: Store, ref: str) -> str:
    """For commands that read a recipe. A tag or a fingerprint stands for the recipe that trained it."""
    names = all_recipes(store.project)
    if ref in names or not (FINGERPRINT.fullmatch(ref) or ref in current_tags(store)):
        return plain_name(store, ref)
    for name in History(store).recipes_of(find_model(store, ref).fingerprint):
        if name in names:
            return name
    raise UserError(f"No recipe here trained `{ref}`; `lm-assets trace {ref}` shows where it came from.")


def _unknown(store: Store, ref: str, recipes: list[str], tags: list[str]) -> str:
    if variant_names(store.project, ref):
        fault = f"`{ref}` is a sweep; name one of its variants, or `{ref}{WINNER}` for the best."
    elif ref in all_recipes(store.project):
        fault = f"`{ref}` has not been built; run `lm-assets build --recipe {ref}`."
    else:
        fault = f"`{ref}` is no trained recipe, no tag, and not the first 6 or more digits of a stored model."
    known = [
        f"{label}: {', '.join(names[:_LISTED])}{', ...' if names[_LISTED:] else ''}."
        for label, names in (("Recipes with a model", recipes), ("Tags", tags))
        if names
    ]
    return " ".join([fault, *known])
