"""`lm-assets verify`."""

import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from lm_assets.assets.model.trained import checkpoints_of
from lm_assets.errors import UserError
from lm_assets.progress import printable
from lm_assets.registry.opening import open_project
from lm_assets.store.shared import SharedStore
from lm_assets.store.store import Store
from lm_assets.store.verification import damaged_results


def run() -> None:
    store = open_project(Path.cwd())
    damaged = [*damaged_results(store, partial(print, file=sys.stderr)), *_damaged_checkpoints(store)]
    for name in damaged:
        print(printable(f"damaged  {name}"))
    if damaged:
        raise UserError("What is listed will not be used. The next build that needs it replaces it.")
    print("Every result and checkpoint is whole.")


def _damaged_checkpoints(store: Store) -> Iterator[str]:
    runs = {path.name for path in store.root.glob("runs/*")}
    if isinstance(store, SharedStore):
        runs |= {key.partition("/")[0] for key in store.remote.listing("runs")}
    for fingerprint in sorted(runs):
        checkpoints = checkpoints_of(store, fingerprint)
        for name in checkpoints.names():
            with checkpoints.opened(name) as whole:
                if not whole and name in checkpoints.names():  # A running job may have just dropped it.
                    yield f"{store.url or store.root.name}/runs/{fingerprint}/checkpoints/{name}"
