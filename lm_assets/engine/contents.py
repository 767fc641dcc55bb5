"""Stopping early: a costly result is keyed by a digest of what its input holds.

The first release keyed it by the input's fingerprint. So where an input of that release holds the same,
its fingerprint serves in the digest's place, and all that was built or begun on it is found as it lies.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from lm_assets.store.records import last_builds
from lm_assets.store.result import Result
from lm_assets.store.store import Store


@dataclass(frozen=True)
class Contents:
    """For a kind of result that reports a `digest` among its metrics."""

    older_digest: Callable[[Result], str | None]
    """Works the digest out for a result of the first release. None where it cannot be told."""
    older_fingerprint: Callable[[], str | None] = lambda: None
    """What that release would call this node."""


def content_id(store: Store, recipe: str, asset: str, fingerprint: str, contents: Contents) -> str | None:
    """None until the result has been built once."""
    if not (digest := _known(store, asset, fingerprint).get("digest")):
        return None
    seen = set()
    for candidate in _candidates(store, recipe, asset, contents):
        if candidate == digest:
            break
        if candidate and candidate not in seen and _older_digest(store, asset, candidate, contents) == digest:
            return candidate
        seen.add(candidate)
    return digest


def note_digest(store: Store, result: Result) -> None:
    """So that what follows from it is known even while the result is damaged, or after it is removed."""
    if not store.note(key := f"digests/{result.manifest['asset']}/{result.fingerprint}"):
        store.set_note(key, {"digest": result.metrics["digest"]})


def was_built(store: Store, asset: str, fingerprint: str) -> bool:
    return bool(_known(store, asset, fingerprint) or store.manifest(asset, fingerprint))


def _known(store: Store, asset: str, fingerprint: str) -> dict[str, Any]:
    if note := store.note(f"digests/{asset}/{fingerprint}"):
        return note
    metrics = (store.manifest(asset, fingerprint) or {}).get("metrics", {})
    return {"digest": metrics["digest"]} if "digest" in metrics else {}


def _candidates(store: Store, recipe: str, asset: str, contents: Contents) -> Iterator[str | None]:
    """Several may hold the same, each with models of its own. The recipe's own come first."""
    for records in last_builds(store, recipe).values():
        if (record := records.get("")) and isinstance(used := record["inputs"].get(asset), str):
            yield record.get("contents", {}).get(used, used)
    yield contents.older_fingerprint()
    notes = set(store.notes(f"digests/{asset}"))
    for fingerprint in sorted(notes | {fingerprint for _, fingerprint in store.stored(asset)}):
        # This machine's own notes rule out the newer ones, without a request to storage for each.
        if fingerprint not in notes or (Store.note(store, f"digests/{asset}/{fingerprint}") or {}).get(
            "older"
        ):
            yield fingerprint


def _older_digest(store: Store, asset: str, fingerprint: str, contents: Contents) -> str | None:
    if known := _known(store, asset, fingerprint):
        return known["digest"] if known.get("older") else None
    result = store.find(asset, fingerprint)
    if digest := result and contents.older_digest(result):
        store.set_note(f"digests/{asset}/{fingerprint}", {"digest": digest, "older": True})
    return digest or None
