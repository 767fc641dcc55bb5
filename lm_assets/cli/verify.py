"""`lm-assets verify`."""

from collections.abc import Iterator

from lm_assets.assets.model.warm_start import checkpoints_of
from lm_assets.cli.terminal import say, warn
from lm_assets.errors import UserError
from lm_assets.registry.opening import open_project
from lm_assets.store.store import Store
from lm_assets.store.verification import damaged_results


def run() -> None:
    store = open_project()
    damaged = [*damaged_results(store, warn), *_damaged_checkpoints(store)]
    for name in damaged:
        say(f"damaged  {name}")
    if damaged:
        raise UserError("What is listed will not be used. The next build that needs it replaces it.")
    print("Every result and checkpoint is whole.")


def _damaged_checkpoints(store: Store) -> Iterator[str]:
    for fingerprint in sorted(store.runs()):
        checkpoints = checkpoints_of(store, fingerprint)
        for name in checkpoints.names():
            with checkpoints.opened(name) as intact:
                if not intact and name in checkpoints.names():  # A running job may have just dropped it.
                    yield f"{store.url or store.root.name}/runs/{fingerprint}/checkpoints/{name}"
