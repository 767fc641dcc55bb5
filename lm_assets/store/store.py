"""The store: immutable results by fingerprint."""

import json
import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from lm_assets.progress import Log
from lm_assets.store import hub_lock
from lm_assets.store.atomic import copy_file, publish_folder, remove_folder, write_json
from lm_assets.store.hashing import FileHashes, hash_file, hash_value
from lm_assets.store.hub_lock import Reference, read_lock, write_lock
from lm_assets.store.result import CARD, MANIFEST, Result, signed, sound_manifest
from lm_assets.store.spares import Spares
from lm_assets.store.versioned_json import now, read_document, stamped, write_document

COLLECTING = "collecting"
"""The lock that `gc` holds."""

Hold = Callable[[Iterable[str]], None]


class Store:
    """Reading creates nothing, so a plan leaves no trace, and a store that is read-only can be used."""

    url: str | None = None
    """Where the results lie, if this folder is only their cache."""

    def __init__(self, project: Path) -> None:
        self.project = project
        self.root = project / ".lm_assets"
        self.spares = Spares(self.root / "spares")
        self.commits_used: dict[Reference, str] = {}
        """What `lock_commits` is to write."""
        self.notices: list[str] = []
        """What was done with a user's files, for the log."""

    @cached_property
    def writable(self) -> bool:
        return not self.root.exists() or os.access(self.root, os.W_OK)

    def find(self, asset: str, fingerprint: str) -> Result | None:
        """The result, unless it must be built. A file is read only if its stamp changed."""
        path = self.result_path(asset, fingerprint)
        if not (manifest := Store.manifest(self, asset, fingerprint)):
            return None
        altered = tuple(self.damaged_files(path, manifest))
        usable = all(name == CARD or self.spares.find(manifest["files"][name]["sha256"]) for name in altered)
        return Result(path, manifest, None, self._private_reader(manifest), altered) if usable else None

    def mend(self, result: Result) -> Result:
        """Puts back each changed small file, and keeps the user's version. A card stays as edited."""
        left = []
        for name in result.altered:
            path, spare = result.location / name, self.spares.find(result.manifest["files"][name]["sha256"])
            if not spare or (name == CARD and path.exists()):
                left.append(name)
                self.notices.append(
                    f"{self.shown(path)} was changed. It stays so, and nothing is built for it."
                )
                continue
            with self.lock(result.fingerprint):
                self._set_aside(result.location, [name] if path.exists() else [])
                copy_file(spare, path)
        return replace(result, altered=tuple(left))

    def keep_spares(self, result: Result) -> None:
        for name, file in result.manifest["files"].items() if self.writable else ():
            if name not in result.altered:
                self.spares.keep(result.path / name, file["sha256"])

    def damaged_files(self, folder: Path, manifest: dict[str, Any]) -> Iterator[str]:
        for name, file in manifest["files"].items():
            with suppress(FileNotFoundError):
                path = folder / name
                if path.stat().st_size == file["bytes"] and self.file_hashes.of(path) == file["sha256"]:
                    continue
            yield name

    def foreign_files(self, folder: Path) -> list[str]:
        """What a result's folder holds that its build did not write. Without a manifest, that may be all."""
        manifest = Store.manifest(self, *folder.parts[-2:])
        intact = (
            {MANIFEST, *manifest["files"]} - {*self.damaged_files(folder, manifest)} if manifest else set()
        )
        names = (path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir())
        return sorted(name for name in names if name not in intact)

    def stored(self, asset: str = "*") -> list[tuple[str, str]]:
        """The asset and fingerprint of each result on this machine, damaged or not."""
        return sorted((path.parent.name, path.name) for path in self.root.glob(f"results/{asset}/[!.]*"))

    def everywhere(self, asset: str = "") -> list[tuple[str, str]]:
        """As `stored`, with those that other machines have shared."""
        return self.stored(asset or "*")

    def derived(self, results: set[tuple[str, str]]) -> Iterator[dict[str, Any]]:
        """The manifests of all that was built from these results, directly or not."""
        manifests = self.manifests() if results else []
        while results:
            made = [
                manifest for manifest in manifests if any(manifest["inputs"].get(a) == f for a, f in results)
            ]
            yield from made
            results = {(manifest["asset"], manifest["fingerprint"]) for manifest in made}

    def manifest(self, asset: str, fingerprint: str) -> dict[str, Any] | None:
        manifest = read_document(self.result_path(asset, fingerprint) / MANIFEST)
        return manifest if sound_manifest(manifest, fingerprint) else None

    def manifests(self, asset: str = "") -> list[dict[str, Any]]:
        """Those of `everywhere` that are not damaged."""
        return list(filter(None, (self.manifest(*entry) for entry in self.everywhere(asset))))

    def read_json(self, manifest: dict[str, Any], name: str) -> Any:
        """One file of a result, without fetching the others."""
        return json.loads((self.result_path(manifest["asset"], manifest["fingerprint"]) / name).read_bytes())

    def share(self, result: Result) -> Result:
        """Makes sure that other machines can have it."""
        return result

    @contextmanager
    def lease(self, fingerprint: str, label: str, log: Log, **about: str) -> Iterator[Log]:
        """Excludes other machines. The caller holds the lock. The log that it gives may raise `LeaseLost`."""
        yield log

    @contextmanager
    def claim(self, log: Log = lambda line: None) -> Iterator[Hold]:
        """Gives a function that keeps `gc` from some fingerprints, until the context or the process ends."""
        name = f"claim-{uuid.uuid4().hex}"
        path = self.root / "claims" / name
        if not self.writable:
            yield lambda fingerprints: None
            return

        def hold(fingerprints: Iterable[str]) -> None:
            with self.lock(COLLECTING):
                path.parent.mkdir(exist_ok=True)
                with path.open("a") as held:
                    held.writelines(f"{fingerprint}\n" for fingerprint in fingerprints)

        try:
            with self.lock(name):
                yield hold
        finally:
            path.unlink(missing_ok=True)
            (self.root / "locks" / name).unlink(missing_ok=True)

    def is_locked(self, name: str) -> bool:
        try:
            with FileLock(self.root / "locks" / name, blocking=False):
                return False
        except Timeout:
            return True

    @contextmanager
    def lock(self, name: str, on_wait: Callable[[], None] = lambda: None) -> Iterator[None]:
        """Excludes other threads and processes. The kernel frees it when its holder dies."""
        lock = FileLock(self.root / "locks" / name)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            on_wait()
            lock.acquire()
        try:
            yield
        finally:
            lock.release()

    def build(self, identity: dict[str, Any], build: Callable[[Path], Mapping[str, Any]]) -> Result:
        """`build` fills a folder and gives the metrics. The caller holds the fingerprint's lock."""
        started = time.monotonic()
        with self.draft(identity["fingerprint"]) as folder:
            metrics = {**build(folder), "seconds": time.monotonic() - started}
            return self.share(self.publish(folder, identity | {"metrics": metrics}))

    @contextmanager
    def draft(self, fingerprint: str) -> Iterator[Path]:
        """An empty folder to build in. The caller holds the fingerprint's lock."""
        path = self.root / "drafts" / fingerprint
        shutil.rmtree(path, ignore_errors=True)
        path.mkdir(parents=True)
        try:
            yield path
        finally:
            shutil.rmtree(path, ignore_errors=True)

    def publish(self, draft: Path, manifest: dict[str, Any]) -> Result:
        """The metrics that the manifest lists as `private` are kept outside the folder, which users copy."""
        files = {
            path.relative_to(draft).as_posix(): {"bytes": path.stat().st_size, "sha256": hash_file(path)}
            for path in sorted(draft.rglob("*"))
            if path.is_file()
        }
        if keys := manifest.get("private"):
            metrics = dict(manifest["metrics"])
            aside = {key: metrics.pop(key) for key in keys if key in metrics}
            self.set_note(_private_key(manifest["fingerprint"]), {"metrics": aside}, replace=True)
            manifest = manifest | {"metrics": metrics}
        manifest = stamped({**manifest, "created": now(), "files": files})
        return self._place(draft, signed(json.loads(json.dumps(manifest))))  # As it will be read back.

    def _place(self, draft: Path, manifest: dict[str, Any]) -> Result:
        write_json(draft / MANIFEST, manifest)
        final = self.result_path(manifest["asset"], manifest["fingerprint"])
        if final.exists():  # It is damaged, or was edited through its link.
            self._set_aside(final, self.foreign_files(final))
            remove_folder(final)
        publish_folder(draft, final)
        return Result(final, manifest, read_private=self._private_reader(manifest))

    def _private_reader(self, manifest: dict[str, Any]) -> Callable[[], Any] | None:
        return partial(self.note, _private_key(manifest["fingerprint"])) if manifest.get("private") else None

    def _set_aside(self, folder: Path, names: list[str]) -> None:
        if not names:
            return
        (parent := self.root / "kept").mkdir(exist_ok=True)
        kept = Path(tempfile.mkdtemp(prefix=f"{folder.parent.name}-{folder.name[:8]}-", dir=parent))
        for name in names:
            (kept / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).rename(kept / name)
        self.notices.append(
            f"{self.shown(folder)} was changed ({', '.join(names[:10])}), and is now as it was built. "
            f"What was changed is kept in {self.shown(kept)}."
        )

    def shown(self, path: Path) -> str:
        """The path relative to the project folder."""
        return str(path.relative_to(self.project))

    def result_path(self, asset: str, fingerprint: str) -> Path:
        return self.root / "results" / asset / fingerprint

    def run_url(self, fingerprint: str) -> str | None:
        return None

    def run_folder(self, fingerprint: str) -> Path:
        """Holds a model's checkpoints, tracker files and cached predictions. It survives a failed build."""
        return self.root / "runs" / fingerprint

    def runs(self) -> set[str]:
        """The fingerprints that have a run folder."""
        return {path.name for path in self.root.glob("runs/*")}

    def note(self, key: str) -> Any:
        """A small fact that is worked out once and then stands, such as a pin. `key` is its path."""
        return read_document(self.root / f"{key}.json")

    def set_note(self, key: str, value: dict[str, Any], replace: bool = False) -> None:
        """In object storage the first value stands, unless a later one is to `replace` it."""
        if self.writable:
            write_document(self.root / f"{key}.json", value)

    def notes(self, folder: str) -> list[str]:
        """The names of those on this machine."""
        return sorted(path.stem for path in self.root.glob(f"{folder}/[!.]*.json"))

    def digest(self, asset: str, fingerprint: str) -> str | None:
        """The digest of a result's content, if it has ever been built."""
        known = self.note(f"digests/{asset}/{fingerprint}")
        return (known or (self.manifest(asset, fingerprint) or {}).get("metrics", {})).get("digest")

    def note_digest(self, result: Result) -> None:
        """Keeps its digest, so that later fingerprints are known even if it is damaged or removed."""
        if not self.note(key := f"digests/{result.manifest['asset']}/{result.fingerprint}"):
            self.set_note(key, {"digest": result.metrics["digest"]})

    def pin(self, name: str) -> dict[str, Any] | None:
        return self.note(f"pins/{hash_value(name)}")

    def set_pin(self, name: str, pin: dict[str, Any]) -> None:
        if self.pin(name) is None:
            self.set_note(f"pins/{hash_value(name)}", {"name": name, **pin})

    def lock_commits(self) -> None:
        """Adds the Hub's commits that were used to `lm_assets.lock`. No entry that it has is changed."""
        if self.commits_used.keys() - read_lock(self.project).keys() and self.writable:
            with self.lock(hub_lock.FILE):
                write_lock(self.project, self.commits_used | read_lock(self.project))

    @cached_property
    def file_hashes(self) -> FileHashes:
        return FileHashes((read_document(self.root / "file_hashes.json") or {}).get("files", {}))

    def save_file_hashes(self) -> None:
        if self.file_hashes.changed and self.writable:
            write_document(self.root / "file_hashes.json", {"files": self.file_hashes.known})
            self.file_hashes.changed = False


def _private_key(fingerprint: str) -> str:
    return f"runs/{fingerprint}/private_metrics"
