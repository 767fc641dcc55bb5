"""Tags and their histories, as the commands show them."""

from typing import Any

from lm_assets.store.outputs import fingerprint_at
from lm_assets.store.records import History
from lm_assets.store.store import Store
from lm_assets.store.tags import Move, current_tags, tag_path
from lm_assets.text_tables import aligned


def tag_entries(store: Store) -> list[dict[str, Any]]:
    """`path` is None where another machine has moved the tag, so that the link here is behind."""
    entries, history = [], History(store)
    for name, move in current_tags(store).items():
        entry, link = move_entry(history, name, move), tag_path(store, name)
        linked = fingerprint_at(link) == entry["fingerprint"]
        entries.append(entry | {"path": store.shown(link) if linked else None})
    return entries


def move_entry(history: History, name: str, move: Move) -> dict[str, Any]:
    asset, fingerprint = (move.models[0][key] if move.models else None for key in ("asset", "fingerprint"))
    return {
        "tag": name,
        "time": move.time,
        "action": move.action,
        "asset": asset,
        "fingerprint": fingerprint,
        "recipe": history.latest(fingerprint).get("recipe"),
        "earlier": [model["fingerprint"] for model in move.models[1:]],
    }


def tag_table(entries: list[dict[str, Any]]) -> str:
    rows = [["tag", "model", "recipe", "since", "path"]]
    for entry in entries:
        path = entry["path"] or "`lm-assets tag {tag} {tag}` links it here".format(**entry)
        rows.append([entry["tag"], entry["fingerprint"][:12], entry["recipe"] or "-", entry["time"], path])
    return aligned(rows)
