"""Finds and removes what no current output and no running job needs."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from lm_assets.store.atomic import remove_folder
from lm_assets.store.result import MANIFEST
from lm_assets.store.shared import SharedStore
from lm_assets.store.store import COLLECTING, Store


@dataclass(frozen=True)
class Garbage:
    place: str
    bytes: int


def collect(store: Store, wanted: Iterable[str], delete: bool) -> list[Garbage]:
    """Also keeps the `wanted` fingerprints. No build can start while this runs."""
    if not store.root.exists():
        return []
    with store.lock(COLLECTING):
        kept = _with_inputs(store, {*wanted, *_running(store, delete), *store.outputs().values()})
        found = []
        for path in [*_unneeded(store, kept)]:
            size = sum(file.stat().st_size for file in path.rglob("*") if file.is_file())
            found.append(Garbage(str(path.relative_to(store.project)), size))
            if delete:
                remove_folder(path)
        if delete:
            hashes = store.file_hashes
            hashes.known = {k: v for k, v in hashes.known.items() if "://" in k or Path(k).exists()}
            hashes.changed = True
            store.save_file_hashes()
        return found + (_collect_shared(store, kept, delete) if isinstance(store, SharedStore) else [])


def _running(store: Store, delete: bool) -> Iterator[str]:
    for claim in store.root.glob("claims/*"):
        if store.is_locked(claim.name):
            try:
                yield from claim.read_text().split()
            except FileNotFoundError:  # It has just ended, and its outputs are read after this.
                continue
        elif delete:
            claim.unlink(missing_ok=True)
            (store.root / "locks" / claim.name).unlink(missing_ok=True)


def _with_inputs(store: Store, roots: set[str]) -> set[str]:
    inputs = {record["fingerprint"]: record["inputs"] for record in store.history()}
    for asset, fingerprint in store.stored():
        if manifest := store.manifest(asset, fingerprint):
            inputs[fingerprint] = manifest["inputs"]
    kept, pending = set(), list(roots)
    while pending:
        if (fingerprint := pending.pop()) not in kept:
            kept.add(fingerprint)
            pending += re.findall(r'"([0-9a-f]{32})"', json.dumps(inputs.get(fingerprint)))
    return kept


def _unneeded(store: Store, kept: set[str]) -> Iterator[Path]:
    for path in sorted([*store.root.glob("results/*/*"), *store.root.glob("runs/*")]):
        if path.is_dir() and path.name not in kept:
            yield path
    for path in sorted(store.root.glob("drafts/*")):
        if path.name.removeprefix("fetch-") not in kept and not store.is_locked(path.name):
            yield path


def _collect_shared(store: SharedStore, kept: set[str], delete: bool) -> list[Garbage]:
    remote = store.remote
    # Listed before the claims are read, so that whatever a job publishes from now on is not here.
    objects = {
        f"{top}/{key}": entry for top in ("results", "runs") for key, entry in remote.listing(top).items()
    }
    own, claimed = store.announce(sorted(kept)) if delete else None, set(kept)
    for claim in (f"claims/{key}" for key in remote.listing("claims")):
        if not claim.startswith(store.claims):
            claimed.update((remote.read_json(claim) or {}).get("fingerprints", ()))
        elif delete and claim != own:
            remote.remove(claim)
    sizes: Counter[str] = Counter()
    for key, entry in objects.items():
        parts = key.split("/")[: 3 if key.startswith("results/") else 2]
        if parts[-1] not in claimed:
            sizes["/".join(parts)] += entry["size"]
    for folder in sizes if delete else ():
        remote.remove(f"{folder}/{MANIFEST}")
        remote.remove(folder)
    return [Garbage(f"{store.url}/{folder}", size) for folder, size in sizes.items()]
