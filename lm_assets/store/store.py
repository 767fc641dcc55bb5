"""The store: immutable results by fingerprint, and the records that give them names."""

import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from lm_assets.errors import UserError
from lm_assets.store.atomic import aside, publish_folder, read_json, write_json
from lm_assets.store.hashing import FileHashes, hash_file, hash_value
from lm_assets.store.result import MANIFEST, Result, sound_manifest

FORMAT_VERSION = 1
COLLECTING = "collecting"
"""The lock that `gc` holds."""


class Store:
    """Reading creates nothing, so a plan leaves no trace."""

    url: str | None = None
    """Where the results lie, if this folder is only their cache."""

    def __init__(self, project: Path) -> None:
        self.project = project
        self.root = project / ".lm_assets"

    def find(self, asset: str, fingerprint: str) -> Result | None:
        """The result, unless it was never built or is damaged. A file is read only if its stamp changed."""
        path = self.result_path(asset, fingerprint)
        manifest = self._read(path / MANIFEST)
        whole = sound_manifest(manifest, fingerprint) and not any(self.damaged_files(path, manifest))
        return Result(path, manifest) if whole else None

    def damaged_files(self, folder: Path, manifest: dict[str, Any]) -> Iterator[str]:
        for name, file in manifest["files"].items():
            with suppress(FileNotFoundError):
                path = folder / name
                if path.stat().st_size == file["bytes"] and self.file_hashes.of(path) == file["sha256"]:
                    continue
            yield name

    def stored(self) -> list[tuple[str, str]]:
        """The asset and fingerprint of each result on this machine, whole or not."""
        return sorted((path.parent.name, path.name) for path in self.root.glob("results/*/[!.]*"))

    def manifest(self, asset: str, fingerprint: str) -> dict[str, Any] | None:
        manifest = self._read(self.result_path(asset, fingerprint) / MANIFEST)
        return manifest if sound_manifest(manifest, fingerprint) else None

    def share(self, result: Result) -> Result:
        """Makes sure that other machines can have it."""
        return result

    @contextmanager
    def claim(self, fingerprints: Iterable[str]) -> Iterator[None]:
        """Keeps `gc` from these results for as long as this process lives."""
        name = f"claim-{uuid.uuid4().hex}"
        path = self.root / "claims" / name
        try:
            with self.lock(name):
                with self.lock(COLLECTING):
                    path.parent.mkdir(exist_ok=True)
                    path.write_text("\n".join(fingerprints))
                yield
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
        files = {
            path.relative_to(draft).as_posix(): {"bytes": path.stat().st_size, "sha256": hash_file(path)}
            for path in sorted(draft.rglob("*"))
            if path.is_file()
        }
        manifest = {"format_version": FORMAT_VERSION, **manifest, "created": _now(), "files": files}
        manifest = json.loads(json.dumps(manifest))  # As it will be read back.
        return self._place(draft, manifest | {"hash": hash_value(manifest)})

    def _place(self, draft: Path, manifest: dict[str, Any]) -> Result:
        write_json(draft / MANIFEST, manifest)
        final = self.result_path(manifest["asset"], manifest["fingerprint"])
        shutil.rmtree(final, ignore_errors=True)  # Only a damaged result is ever in the way.
        publish_folder(draft, final)
        return Result(final, manifest)

    def run_url(self, fingerprint: str) -> str | None:
        return self.url and f"{self.url}/runs/{fingerprint}"

    def run_folder(self, fingerprint: str) -> Path:
        """Holds a model's checkpoints, tracker files and cached answers. It survives a failed build."""
        return self.root / "runs" / fingerprint

    def output_path(self, recipe: str, asset: str) -> Path:
        return self.project / "outputs" / recipe / asset

    def outputs(self) -> dict[tuple[str, str], str]:
        """The fingerprint that each recipe's assets point to."""
        links = (path for path in self.project.glob("outputs/*/[!.]*") if path.is_symlink())
        return {(link.parent.name, link.name): link.readlink().name for link in sorted(links)}

    def output(self, recipe: str, asset: str) -> Result:
        link = self.output_path(recipe, asset)
        if link.is_symlink() and (result := self.find(asset, link.readlink().name)):
            return result
        key = asset if recipe == "default" else f"{recipe}/{asset}"
        state = "is missing or damaged" if link.is_symlink() else "has not been built"
        raise UserError(f"{key} {state}; run `dagster asset materialize --select {key}`.")

    def set_output(self, recipe: str, asset: str, target: Path) -> None:
        link = self.output_path(recipe, asset)
        if link.exists() and not link.is_symlink():
            # Copying a project can turn our link into a folder, which may since have been edited.
            link.rename(aside(link).with_name(f"{link.name}.kept-{_now().replace(':', '')}"))
        link.parent.mkdir(parents=True, exist_ok=True)
        draft = aside(link)
        draft.symlink_to(os.path.relpath(target.resolve(), link.parent.resolve()), target_is_directory=True)
        draft.replace(link)

    def last_builds(self, recipe: str) -> dict[str, Any]:
        """Each asset's latest record, by partition ("" where it has none)."""
        return (self._read(self._builds_path(recipe, ".json")) or {}).get("assets", {})

    def record_builds(self, recipe: str, records: list[dict[str, Any]]) -> None:
        """Notes what a recipe's assets now are. File names live here, since no fingerprint holds them."""
        with self.lock(f"builds-{recipe}"):
            assets = self.last_builds(recipe)
            new = [r for r in records if assets.get(r["asset"], {}).get(r["partition"]) != r]
            if not new:
                return
            for record in new:
                assets.setdefault(record["asset"], {})[record["partition"]] = record
            path, stamp = self._builds_path(recipe, ".history.jsonl"), {"format_version": FORMAT_VERSION}
            path.parent.mkdir(exist_ok=True)
            with path.open("a") as history:
                # A kill may have cut the last line short, so these start on a new one.
                history.write("\n" if history.tell() else "")
                history.writelines(json.dumps(stamp | {"time": _now()} | record) + "\n" for record in new)
            self._write(self._builds_path(recipe, ".json"), {"assets": assets})

    def history(self) -> Iterator[dict[str, Any]]:
        """Every record that a recipe's asset has had, with the `recipe`. Each recipe's are in order."""
        for path in sorted(self.root.glob("builds/*.history.jsonl")):
            with path.open("rb") as lines:
                for line in lines:
                    with suppress(ValueError):
                        yield json.loads(line) | {"recipe": path.name.removesuffix(".history.jsonl")}

    def pin(self, name: str) -> dict[str, Any] | None:
        return self._note(f"pins/{hash_value(name)}.json")

    def set_pin(self, name: str, pin: dict[str, Any]) -> None:
        if self.pin(name) is None:
            self._set_note(f"pins/{hash_value(name)}.json", {"name": name, **pin})

    def baseline(self, fingerprint: str) -> dict[str, Any] | None:
        """What an untrained model scored, which every run on the same model and data starts from."""
        return (self._note(f"baselines/{fingerprint}.json") or {}).get("figures")

    def set_baseline(self, fingerprint: str, figures: dict[str, Any]) -> None:
        self._set_note(f"baselines/{fingerprint}.json", {"figures": figures})

    @cached_property
    def file_hashes(self) -> FileHashes:
        return FileHashes((self._read(self.root / "file_hashes.json") or {}).get("files", {}))

    def save_file_hashes(self) -> None:
        if self.file_hashes.changed:
            self._write(self.root / "file_hashes.json", {"files": self.file_hashes.known})
            self.file_hashes.changed = False

    def result_path(self, asset: str, fingerprint: str) -> Path:
        return self.root / "results" / asset / fingerprint

    def _builds_path(self, recipe: str, suffix: str) -> Path:
        return self.root / "builds" / f"{recipe}{suffix}"

    def _note(self, key: str) -> Any:
        return self._read(self.root / key)

    def _set_note(self, key: str, value: dict[str, Any]) -> None:
        self._write(self.root / key, value)

    def _write(self, path: Path, value: dict[str, Any]) -> None:
        write_json(path, {"format_version": FORMAT_VERSION, **value})

    def _read(self, path: Path) -> Any:
        return readable(read_json(path), str(path))


def readable(value: Any, place: str) -> Any:
    if not isinstance(value, dict):
        return None
    if isinstance(version := value.get("format_version"), int) and version > FORMAT_VERSION:
        raise UserError(f"{place} was written by a newer lm_assets; upgrade to read it.")
    return value


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
