"""The settings and inputs of each run, so that another run can carry on from one."""

from typing import Any

from lm_assets.store.shared import SharedStore
from lm_assets.store.store import Store


def note_identity(store: Store, identity: dict[str, Any]) -> None:
    """It lies in the run's folder, and so goes when `gc` removes that."""
    store.set_note(_key(identity["fingerprint"]), identity)


def known_runs(store: Store, asset: str) -> list[dict[str, Any]]:
    """Finished or stopped, each as a manifest starts. An earlier release noted nothing of a stopped one."""
    runs = {path.name for path in store.root.glob("runs/*")} | {run for _, run in store.stored(asset)}
    if isinstance(store, SharedStore):
        runs |= {key.partition("/")[0] for key in store.remote.listing("runs")}
    found = (store.note(_key(run)) or store.manifest(asset, run) for run in sorted(runs))
    return [identity for identity in found if identity and identity.get("asset") == asset]


def _key(fingerprint: str) -> str:
    return f"runs/{fingerprint}/identity"
