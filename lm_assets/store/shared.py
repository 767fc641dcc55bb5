"""A store in object storage, with the project's local store as its cache.

Storage cannot rename. A result's files go up under their hashes, where no other build of it can overwrite
them, and the result exists once its manifest does. Of two machines that publish at once, the first wins.
"""

import socket
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from lm_assets.progress import Log, Notice
from lm_assets.recipe.loader import load_settings
from lm_assets.recipe.settings import Settings
from lm_assets.store.hashing import hash_file, hash_value
from lm_assets.store.leases import Lease, Leases
from lm_assets.store.remote import Remote
from lm_assets.store.result import MANIFEST, Damaged, Result, signed, sound_manifest
from lm_assets.store.store import COLLECTING, Hold, Store
from lm_assets.store.versioned_json import readable, stamped

_UNCONDITIONAL = (
    "rejects or ignores `If-None-Match`. Builds and leases work without it, but of two machines that publish "
    "one result or move one tag at the same instant, the later may replace the earlier."
)
_LEASE: ContextVar[Lease | None] = ContextVar("lease", default=None)
"""The lease of the build that this thread is in. Every `Store` object must see it."""


def open_store(project: Path) -> Store:
    settings = load_settings(project)
    return SharedStore(project, settings.store, settings.lease_seconds) if settings.store else Store(project)


class SharedStore(Store):
    def __init__(self, project: Path, url: str, lease_seconds: int = Settings.lease_seconds) -> None:
        super().__init__(project)
        self.remote, self._lease_seconds = Remote(url), lease_seconds
        self.url = self.remote.url
        self.claims = f"claims/{hash_value([socket.gethostname(), str(project.resolve())])}"
        """Where this project folder says what it needs."""

    @cached_property
    def leases(self) -> Leases:
        return Leases(self.remote.url, self._lease_seconds, self.project)

    @contextmanager
    def lease(self, fingerprint: str, label: str, log: Log, **about: str) -> Iterator[Log]:
        with self.leases.held(fingerprint, label, log, **about) as lease:
            outer = _LEASE.set(lease)
            try:
                yield lease.watching(log)
            finally:
                _LEASE.reset(outer)

    def run_url(self, fingerprint: str) -> str:
        """Under the run's lease it names the ticket too, for `FencedFolder`."""
        lease = _lease_of(fingerprint)
        return f"{self.url}/runs/{fingerprint}" + (f"#{lease.ticket}" if lease else "")

    def runs(self) -> set[str]:
        return super().runs() | {key.partition("/")[0] for key in self.remote.listing("runs")}

    def build(self, identity: dict[str, Any], build: Callable[[Path], Mapping[str, Any]]) -> Result:
        if not (lease := _lease_of(identity["fingerprint"])):
            return super().build(identity, build)

        def while_held(folder: Path) -> Mapping[str, Any]:
            metrics = build(folder)
            lease.check()
            return metrics

        result = super().build(identity, while_held)
        lease.check()  # Tidying up is then left to a successor, who may be reading the checkpoints.
        return result

    def find(self, asset: str, fingerprint: str) -> Result | None:
        if manifest := self.shared_manifest(asset, fingerprint):
            prefix = _key(manifest)
            sizes = {f"{prefix}/{key}": entry["size"] for key, entry in self.remote.listing(prefix).items()}
            files = manifest["files"]
            if all(sizes.get(object_key(manifest, name)) == files[name]["bytes"] for name in files):
                return Result(
                    self.result_path(asset, fingerprint),
                    manifest,
                    partial(self._fetch, manifest),
                    self._private_reader(manifest),
                )
        return super().find(asset, fingerprint)

    def shared(self, asset: str = "") -> list[tuple[str, str]]:
        """The asset and fingerprint of each result in storage, damaged or not."""
        keys = (f"{asset}/{key}".lstrip("/").split("/") for key in self.remote.listing(f"results/{asset}"))
        return [(key[0], key[1]) for key in keys if key[2:] == [MANIFEST]]

    def everywhere(self, asset: str = "") -> list[tuple[str, str]]:
        return sorted({*super().everywhere(asset), *self.shared(asset)})

    def shared_manifest(self, asset: str, fingerprint: str) -> dict[str, Any] | None:
        key = f"results/{asset}/{fingerprint}/{MANIFEST}"
        manifest = readable(self.remote.read_json(key), f"{self.url}/{key}")
        return manifest if sound_manifest(manifest, fingerprint) and manifest["asset"] == asset else None

    def manifest(self, asset: str, fingerprint: str) -> dict[str, Any] | None:
        return super().manifest(asset, fingerprint) or self.shared_manifest(asset, fingerprint)

    def read_json(self, manifest: dict[str, Any], name: str) -> Any:
        return self.remote.read_json(object_key(manifest, name)) or super().read_json(manifest, name)

    def share(self, result: Result) -> Result:
        if result.fetch:
            return result
        manifest, key = _with_edited_card(result), _key(result.manifest)
        for name in manifest["files"]:
            self.remote.upload(result.path / name, object_key(manifest, name))
        for _ in range(3):
            self.remote.write_json(f"{key}/{MANIFEST}", manifest, only_if_new=True)
            version = self.remote.version(f"{key}/{MANIFEST}")
            if (shared := self.find(manifest["asset"], result.fingerprint)) and shared.fetch:
                return shared
            if version:  # A damaged one is in the way.
                self.remote.replace_json(f"{key}/{MANIFEST}", version, manifest)
        raise Damaged(f"{self.url}/{key} is not as it was just written; check the storage, and run again.")

    def altered_objects(self, manifest: dict[str, Any]) -> Iterator[str]:
        for name, file in manifest["files"].items():
            with suppress(FileNotFoundError):
                if self.remote.sha256(object_key(manifest, name)) == file["sha256"]:
                    continue
            yield name

    def withdraw(self, asset: str, fingerprint: str, damaged: dict[str, Any] | None) -> None:
        """Removes the manifest, unless another machine has since replaced the `damaged` one."""
        version = self.remote.version(key := f"results/{asset}/{fingerprint}/{MANIFEST}")
        if version and self.shared_manifest(asset, fingerprint) == damaged:
            self.remote.replace_json(key, version, None)

    @contextmanager
    def claim(self, log: Log = lambda line: None) -> Iterator[Hold]:
        """In storage, a claim stands until this project runs `gc`: no other can tell if it has lapsed."""
        if not self.remote.writes_conditionally:
            log(Notice(f"{self.url} {_UNCONDITIONAL}"))
        with super().claim() as hold_here:

            def hold(fingerprints: Iterable[str]) -> None:
                hold_here(needed := sorted(fingerprints))
                self.announce(needed)
                if self.leases.taken(COLLECTING):  # That `gc` may have read the claims before this one.
                    with self.lock(COLLECTING), self.collecting(log):
                        pass

            yield hold

    def collecting(self, log: Log) -> AbstractContextManager[Lease]:
        """The lease under which `gc` deletes. The caller holds the lock of that name."""
        return self.leases.held(COLLECTING, "`gc`", log)

    def announce(self, fingerprints: list[str]) -> str:
        key = f"{self.claims}/{hash_value(fingerprints)}.json"
        self.remote.write_json(key, stamped({"fingerprints": fingerprints}))
        return key

    def _fetch(self, manifest: dict[str, Any]) -> None:
        asset, fingerprint = manifest["asset"], manifest["fingerprint"]
        with self.lock(name := f"fetch-{fingerprint}"):
            if (cached := super().find(asset, fingerprint)) and cached.manifest == manifest:
                self.mend(cached)
                return
            with self.draft(name) as folder:
                for name in manifest["files"]:
                    with suppress(FileNotFoundError):
                        self.remote.download(object_key(manifest, name), folder / name)
                for name in self.damaged_files(folder, manifest):
                    self.withdraw(asset, fingerprint, manifest)
                    raise Damaged(
                        f"{self.url}/{_key(manifest)}: {name} is damaged. The next build replaces it."
                    )
                self._place(folder, manifest)

    def note(self, key: str) -> Any:
        return readable(self.remote.read_json(f"{key}.json"), f"{self.url}/{key}.json") or super().note(key)

    def set_note(self, key: str, value: dict[str, Any], replace: bool = False) -> None:
        self.remote.write_json(f"{key}.json", stamped(value), only_if_new=not replace)
        super().set_note(key, value)


def _lease_of(fingerprint: str) -> Lease | None:
    return lease if (lease := _LEASE.get()) and lease.name == fingerprint else None


def _with_edited_card(result: Result) -> dict[str, Any]:
    """Its manifest, taking in a card that was edited or deleted."""
    files = {name: file for name, file in result.manifest["files"].items() if name not in result.altered}
    for name in result.altered:
        if (path := result.path / name).exists():
            files[name] = {"bytes": path.stat().st_size, "sha256": hash_file(path)}
    return signed(result.manifest | {"files": files}) if result.altered else result.manifest


def manifest_key(manifest: dict[str, Any]) -> str:
    return f"{_key(manifest)}/{MANIFEST}"


def object_key(manifest: dict[str, Any], name: str) -> str:
    """Where one of a result's files lies in storage."""
    return f"{_key(manifest)}/{manifest['files'][name]['sha256'][:16]}/{name}"


def _key(manifest: dict[str, Any]) -> str:
    return f"results/{manifest['asset']}/{manifest['fingerprint']}"
