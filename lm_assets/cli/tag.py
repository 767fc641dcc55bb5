"""`lm-assets tag`."""

from lm_assets.cli.terminal import print_json, warn
from lm_assets.errors import UserError
from lm_assets.registry import tagging
from lm_assets.registry.opening import open_project
from lm_assets.registry.references import find_model
from lm_assets.registry.thresholds import held_back
from lm_assets.reports.tags import move_entry, tag_entries, tag_table
from lm_assets.store.records import History
from lm_assets.store.store import Store
from lm_assets.store.tags import tag_history
from lm_assets.text_tables import aligned


def run(
    ref: str | None,
    name: str | None,
    rollback: str | None,
    remove: str | None,
    history: str | None,
    force: bool,
    json: bool,
) -> None:
    store = open_project()
    if history is not None:
        return _show_history(store, history, json)
    if ref is not None:
        if name is None:
            raise UserError(f"Give a model and a name for it, as in `lm-assets tag {ref} prod`.")
        model = find_model(store, ref)
        if not force and ref != name and (reason := held_back(store, ref, model, warn)):
            raise UserError(f"`{ref}` is not tagged, since {reason}. To tag it anyway, add `--force`.")
        tagging.promote(store, name, model)
    elif rollback is not None:
        tagging.roll_back(store, name := rollback)
    elif remove is not None:
        tagging.remove(store, name := remove)
    for notice in store.notices:
        warn(notice)
    entries = [entry for entry in tag_entries(store) if name in (None, entry["tag"])]
    if json:
        print_json(entries)
    elif remove:
        print(f"Removed the tag `{name}`. Its models stay until `lm-assets gc` finds them unused.")
    elif name:
        print("`{tag}` is now {fingerprint:.12}, in {path}".format(**entries[0]))
        for earlier in entries[0]["earlier"][:1]:
            print(f"To go back to {earlier[:12]}: lm-assets tag --rollback {name}")
    else:
        print(tag_table(entries) if entries else "There are no tags. To make one: lm-assets tag default prod")


def _show_history(store: Store, name: str, json: bool) -> None:
    builds = History(store)
    if not (moves := [move_entry(builds, name, move) for move in tag_history(store, name)]):
        raise tagging.no_such_tag(store, name)
    rows = [[m["time"], m["action"], (m["fingerprint"] or "-")[:12], m["recipe"] or "-"] for m in moves]
    print_json(moves) if json else print(aligned([["time", "action", "model", "recipe"], *rows]))
