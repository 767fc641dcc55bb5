"""Moves tags, and their links in `outputs/tags/`."""

from collections.abc import Callable

from lm_assets.assets.kinds import KINDS
from lm_assets.errors import UserError
from lm_assets.recipe.loader import all_recipes, recipe_names, valid_name
from lm_assets.recipe.sweeps import WINNER
from lm_assets.registry.references import FINGERPRINT, recipe_models
from lm_assets.store.outputs import remove_link, set_link
from lm_assets.store.result import Result
from lm_assets.store.store import Store
from lm_assets.store.tags import Stack, current_tags, move_tag, tag_path

_NAME_LENGTH = 64


def promote(store: Store, name: str, model: Result) -> Stack:
    if name not in current_tags(store):
        _check_name(store, name)
    entry = {"asset": model.manifest["asset"], "fingerprint": model.fingerprint}
    return _move(store, name, "set", lambda before: before if before[:1] == [entry] else [entry, *before])


def roll_back(store: Store, name: str) -> Stack:
    def earlier(before: Stack) -> Stack:
        if len(before) < 2:
            raise UserError(
                f"`{name}` has no earlier model to go back to. `lm-assets tag --history {name}` lists those "
                f"that it has had, and `lm-assets tag FINGERPRINT {name}` picks one that is still stored."
            )
        return before[1:]

    return _move(store, _existing(store, name), "rollback", earlier)


def remove(store: Store, name: str) -> None:
    _move(store, _existing(store, name), "remove", lambda before: [])


def no_such_tag(store: Store, name: str) -> UserError:
    return UserError(f"There is no tag `{name}`. The tags are: {', '.join(current_tags(store)) or 'none'}.")


def _move(store: Store, name: str, action: str, change: Callable[[Stack], Stack]) -> Stack:
    """Before the tag names a model, that is held against `gc` and fetched to this machine."""
    fetched: dict[str, Result] = {}

    def checked(before: Stack) -> Stack:
        for model in (after := change(before))[:1]:
            hold([fingerprint := model["fingerprint"]])
            if not (result := store.find(model["asset"], fingerprint)):
                raise UserError(
                    f"The model {fingerprint[:12]} is missing or damaged, so `{name}` stays as it is."
                )
            fetched[fingerprint] = store.share(store.mend(result))
            fetched[fingerprint].path.stat()
        return after

    with store.lock(f"tag-{name}"), store.claim() as hold:
        if models := move_tag(store, name, action, checked):
            set_link(store, tag_path(store, name), fetched[models[0]["fingerprint"]])
        else:
            remove_link(tag_path(store, name))
    return models


def _existing(store: Store, name: str) -> str:
    if name not in current_tags(store):
        raise no_such_tag(store, name)
    return name


def _check_name(store: Store, name: str) -> None:
    """Letter case does not tell names apart, since on some file systems it does not."""
    recipes = [*all_recipes(store.project), *recipe_models(store)]
    taken = {other.lower(): f"the recipe `{other}`" for other in recipes}
    taken |= {other.lower(): f"the tag `{other}`" for other in current_tags(store)}
    sweeps = filter(None, recipe_names(store.project).values())
    taken |= {f"{other}{WINNER}".lower(): f"the winner of the sweep `{other}`" for other in sweeps}
    taken |= {kind.name: "an asset" for kind in KINDS}
    if not valid_name(name) or len(name) > _NAME_LENGTH:
        fault = f"use up to {_NAME_LENGTH} letters, digits and _, with single dots or hyphens between them"
    elif name.lower() in taken:
        fault = f"it would be taken for {taken[name.lower()]}"
    elif FINGERPRINT.fullmatch(name):
        fault = f"it would be taken for a fingerprint; try `v{name}`"
    elif name.lower().endswith((".yaml", ".yml")):
        fault = "it would be taken for a recipe's file"
    else:
        return
    raise UserError(f"`{name}` cannot be a tag: {fault}.")
