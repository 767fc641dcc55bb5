"""Finds and removes what nothing needs. Whatever is in doubt is kept."""

import json
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from lm_assets.store import activity
from lm_assets.store.atomic import remove_folder
from lm_assets.store.leases import Lease
from lm_assets.store.outputs import TAGS, current_outputs, fingerprint_at, output_path
from lm_assets.store.records import all_builds, last_builds, recorded_recipes
from lm_assets.store.result import MANIFEST
from lm_assets.store.runs import UnfinishedRun, unfinished_runs
from lm_assets.store.shared import SharedStore
from lm_assets.store.store import COLLECTING, Store
from lm_assets.store.tags import current_tags


@dataclass
class Collection:
    garbage: dict[str, int] = field(default_factory=dict)
    """The bytes in each place."""
    unfinished: list[UnfinishedRun] = field(default_factory=list)
    """Those that are kept."""
    edited: dict[str, list[str]] = field(default_factory=dict)
    """Results that are kept only for what a user changed or saved in them."""


def collect(
    store: Store,
    wanted: Iterable[str],
    models: list[str],
    abandoned: Callable[[UnfinishedRun], bool],
    delete: bool,
    let_go: Container[str] = (),
    submitted: Iterable[str] = (),
) -> Collection:
    """Keeps what is `wanted` or tagged, running jobs, unfinished runs, and outputs but those of `let_go`.

    It also keeps what `submitted` batch jobs need. No build starts meanwhile, and no tag moves.
    """
    collection = Collection()
    if not store.root.exists():
        return collection
    with store.lock(COLLECTING) if delete or store.writable else nullcontext():
        running = {*_running(store, delete), *submitted}
        runs = [run for run in unfinished_runs(store, models) if run.fingerprint not in running]
        collection.unfinished = [run for run in runs if not abandoned(run)]
        outputs = [result for (recipe, _), result in current_outputs(store).items() if recipe not in let_go]
        roots = {*wanted, *running, *outputs, *_tagged(store), *_resumable(store, collection.unfinished)}
        kept = _with_inputs(store, roots)
        for asset, fingerprint in store.stored():
            folder = store.result_path(asset, fingerprint)
            if fingerprint not in kept and folder.is_dir() and (names := store.foreign_files(folder)):
                collection.edited[store.shown(folder)] = names
        if collection.edited:
            kept = _with_inputs(store, roots | {Path(place).name for place in collection.edited})
        kept -= {run.fingerprint for run in runs if run not in collection.unfinished}
        for path in [*_unneeded(store, kept)]:
            collection.garbage[store.shown(path)] = sum(
                f.stat().st_size for f in path.rglob("*") if f.is_file()
            )
            if delete:
                remove_folder(path)
        if delete:
            _trim_caches(store, kept)
        if isinstance(store, SharedStore):
            with store.collecting(partial(print, file=sys.stderr)) if delete else nullcontext() as lease:
                collection.garbage |= _collect_shared(store, kept, lease)
    return collection


def _running(store: Store, delete: bool) -> Iterator[str]:
    for claim in store.root.glob("claims/*"):
        if not store.writable or store.is_locked(claim.name):
            try:
                yield from claim.read_text().split()
            except FileNotFoundError:  # It has just ended, and its outputs are read after this.
                continue
        elif delete:
            claim.unlink(missing_ok=True)
            (store.root / "locks" / claim.name).unlink(missing_ok=True)


def _tagged(store: Store) -> Iterator[str]:
    """Each tag's model and those that it can roll back to, with their evaluations and exports."""
    stacks = (move.models for move in current_tags(store).values())
    models = {(model["asset"], model["fingerprint"]) for stack in stacks for model in stack}
    yield from (fingerprint for _, fingerprint in models)
    yield from (manifest["fingerprint"] for manifest in store.derived(models))
    yield from filter(None, map(fingerprint_at, output_path(store, TAGS, "").glob("*")))  # It may be behind.


def _resumable(store: Store, runs: list[UnfinishedRun]) -> Iterator[str]:
    """The runs and their inputs. Where those are not known, they may be any recipe's latest."""
    for run in runs:
        yield run.fingerprint
        yield from _fingerprints_in(run.record)
    for recipe in recorded_recipes(store) if not all(run.record for run in runs) else ():
        yield from _fingerprints_in(last_builds(store, recipe))


def _fingerprints_in(value: object) -> list[str]:
    return re.findall(r'"([0-9a-f]{32})"', json.dumps(value))


def _with_inputs(store: Store, roots: set[str]) -> set[str]:
    """The roots and all that they were built from, by their manifests and each recipe's last record."""
    latest = {(record["recipe"], record["fingerprint"]): record["inputs"] for record in all_builds(store)}
    inputs: dict[str, list[object]] = defaultdict(list)
    for (_, fingerprint), recorded in latest.items():
        inputs[fingerprint].append(recorded)
    # A model that another machine built and tagged has its inputs only in storage.
    assets: dict[str, list[str]] = defaultdict(list)
    for asset, fingerprint in store.everywhere():
        assets[fingerprint].append(asset)
    kept, pending = set(), list(roots)
    while pending:
        if (fingerprint := pending.pop()) not in kept:
            kept.add(fingerprint)
            manifests = filter(None, (store.manifest(asset, fingerprint) for asset in assets[fingerprint]))
            pending += _fingerprints_in([inputs[fingerprint], [manifest["inputs"] for manifest in manifests]])
    return kept


def _unneeded(store: Store, kept: set[str]) -> Iterator[Path]:
    # Runs go first: without its result, a finished one would pass for unfinished.
    for path in [*sorted(store.root.glob("runs/*")), *sorted(store.root.glob("results/*/*"))]:
        if path.is_dir() and path.name not in kept:
            yield path
    for path in sorted(store.root.glob("drafts/*")) if store.writable else ():
        if path.name.removeprefix("fetch-") not in kept and not store.is_locked(path.name):
            yield path


def _trim_caches(store: Store, kept: set[str]) -> None:
    for fingerprint in set(activity.begun(store)) - kept:
        activity.forget(store, fingerprint)
    store.file_hashes.retain(lambda name: "://" in name or Path(name).exists())
    store.save_file_hashes()
    manifests = filter(None, (Store.manifest(store, *entry) for entry in store.stored()))
    store.spares.remove_all_but(
        {file["sha256"] for manifest in manifests for file in manifest["files"].values()}
    )


def _collect_shared(store: SharedStore, kept: set[str], lease: Lease | None) -> dict[str, int]:
    """It deletes only with the lease, which a build that is starting waits for."""
    remote, delete = store.remote, lease is not None
    # Listed before the claims are read, so that whatever a job publishes from now on is not here.
    objects = {
        f"{top}/{key}": entry["size"]
        for top in ("runs", "results", "leases")
        for key, entry in remote.listing(top).items()
    }
    announced, claimed = store.announce(sorted(kept)) if delete else None, {*kept, COLLECTING}
    for claim in (f"claims/{key}" for key in remote.listing("claims")):
        if not claim.startswith(store.claims):
            claimed.update((remote.read_json(claim) or {}).get("fingerprints", ()))
        elif delete and claim != announced:
            remote.remove(claim)
    claimed.update(filter(store.leases.elsewhere, store.leases.taken()))
    folders: dict[str, list[str]] = {}
    for key in objects:
        parts = key.split("/")[: 3 if key.startswith("results/") else 2]
        if parts[-1] not in claimed:
            folders.setdefault("/".join(parts), []).append(key)
    for folder, keys in folders.items():
        if lease:
            lease.check()
            remote.delete([key for key in keys if key == f"{folder}/{MANIFEST}"])
            remote.delete(keys)
    return {
        f"{store.url}/{folder}": sum(objects[key] for key in keys)
        for folder, keys in folders.items()
        if not folder.startswith("leases/")
    }
