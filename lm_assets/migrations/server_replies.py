"""Finds the replies of a server whose URL has parameters, which 5b652e7 kept under the URL without them.

Nothing stored says which parameters they were given under. So they are copied once, to the address that the
project's recipes have at the upgrade, and only if those agree on it. A kill leaves that to the next command.
"""

from collections import defaultdict
from contextlib import suppress
from dataclasses import replace

from lm_assets.assets.base.answering_model import KNOWN_MODELS, REPLIES, replies_folder, server_identity
from lm_assets.errors import UserError
from lm_assets.recipe.loader import load_recipe, recipe_names
from lm_assets.recipe.schema.named_model import server_of
from lm_assets.recipe.urls import without_query
from lm_assets.store.folder import open_folder
from lm_assets.store.hashing import hash_value
from lm_assets.store.store import Store

_DONE = "migrations/server_replies"


def copy_server_replies(store: Store) -> None:
    may_have_replies = store.root.exists() if store.url else (store.root / REPLIES).exists()
    if store.writable and may_have_replies and not Store.note(store, _DONE):
        with suppress(OSError):  # A full disk must not keep `gc` from running.
            _copy(store)


def _copy(store: Store) -> None:
    new_names, all_loaded = _new_names(store)
    for old, names in new_names.items():
        if store.note(note := f"{KNOWN_MODELS}/{old}"):  # A later release made it, or has seen to it.
            continue
        if len(names) == 1 and old not in names:
            places = (replies_folder(store, name) for name in (old, *names))
            source, target = (open_folder(place.path, place.url) for place in places)
            for name in source.names():
                target.write_json(name, source.read_json(name))
        store.set_note(note, {})
    if all_loaded:
        Store.set_note(store, _DONE, {})


def _new_names(store: Store) -> tuple[dict[str, set[str]], bool]:
    """The folders of the recipes' servers, by their names in 5b652e7; and whether every recipe loaded."""
    names, all_loaded = defaultdict(set), True
    for name in recipe_names(store.project):
        try:
            recipe = load_recipe(store.project, name)
        except UserError:
            all_loaded = False
            continue
        teachers = [source.answered_by for source in recipe.data.taught.values()]
        for server in filter(None, map(server_of, teachers + [entry.judge for entry in recipe.evaluation])):
            bare = replace(server, url=without_query(server.url))
            names[hash_value(server_identity(bare))].add(hash_value(server_identity(server)))
    return names, all_loaded
