"""Reads every stored result back, and names what is damaged."""

from collections.abc import Iterator

from lm_assets.progress import Log, Progress
from lm_assets.store.result import CARD, MANIFEST
from lm_assets.store.shared import SharedStore
from lm_assets.store.store import Store


def damaged_results(store: Store, log: Log) -> Iterator[str]:
    """Yields each damaged file. No later build uses it, even if its stamp has not changed."""
    stored = store.stored()
    progress = Progress(log, "Verifying", len(stored))
    store.file_hashes.retain(lambda name: not name.startswith(f"{store.root}/results/"))
    for done, (asset, fingerprint) in enumerate(stored, 1):
        folder, manifest = store.result_path(asset, fingerprint), Store.manifest(store, asset, fingerprint)
        names = list(store.damaged_files(folder, manifest)) if manifest else [MANIFEST]
        for name in names if folder.exists() else ():
            if name == CARD:
                log(f"{store.shown(folder / name)} was changed, which does a model card no harm.")
            else:
                yield store.shown(folder / name)
        progress.update(done)
    if stored:
        store.save_file_hashes()
    if isinstance(store, SharedStore):
        yield from _damaged_objects(store, log)


def _damaged_objects(store: SharedStore, log: Log) -> Iterator[str]:
    stored = store.shared()
    progress = Progress(log, f"Verifying {store.url}", len(stored))
    for done, (asset, fingerprint) in enumerate(stored, 1):
        manifest = store.shared_manifest(asset, fingerprint)
        if names := list(store.altered_objects(manifest)) if manifest else [MANIFEST]:
            store.withdraw(asset, fingerprint, manifest)
            yield from (f"{store.url}/results/{asset}/{fingerprint}/{name}" for name in names)
        progress.update(done)
