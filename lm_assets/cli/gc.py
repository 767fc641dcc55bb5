"""`lm-assets gc`."""

from collections.abc import Iterator
from pathlib import Path

from lm_assets.errors import UserError
from lm_assets.progress import printable
from lm_assets.recipe.loader import recipe_names
from lm_assets.stages.graph import Graph
from lm_assets.stages.node import with_upstream
from lm_assets.store.garbage import collect
from lm_assets.store.shared import open_store
from lm_assets.store.store import Store


def run(delete: bool) -> None:
    store = open_store(Path.cwd())
    garbage = collect(store, set(_wanted(store)), delete)
    for entry in garbage:
        print(printable(f"{entry.bytes / 1e6:>10,.1f} MB  {entry.place}"))
    amount = f"{len(garbage):,} folders, {sum(entry.bytes for entry in garbage) / 1e6:,.1f} MB"
    if not garbage:
        print("There is nothing to remove.")
    elif delete:
        print(f"Removed {amount}.")
    else:
        print(f"Nothing was removed. `lm-assets gc --delete` removes these {amount}.")


def _wanted(store: Store) -> Iterator[str]:
    """What each recipe would use if it were built now, such as the checkpoints of a run that was stopped."""
    for name in recipe_names(store.project):
        if not (builds := store.last_builds(name)):
            continue
        try:
            graph = Graph(store, name)
            last = graph.node("evaluation" if "evaluation" in graph.layout else graph.recipe.result_asset)
            yield from (node.fingerprint for node in with_upstream([last]))
        except UserError:  # Its data may only be out of reach, so keep all that may be its own.
            yield from (record["fingerprint"] for asset in builds.values() for record in asset.values())
            yield from (path.name for path in store.root.glob("runs/*"))
