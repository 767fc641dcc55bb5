"""The store: immutable results by fingerprint, and the records that give them names."""

import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from lm_assets.errors import UserError
from lm_assets.store.atomic import aside, publish_folder, read_json, write_json
from lm_assets.store.hashing import FileHashes, hash_file, hash_value

FORMAT_VERSION = 1
MANIFEST = "manifest.json"


@dataclass(frozen=True)
class Result:
    path: Path
    manifest: dict[str, Any]

    @property
    def metrics(self) -> dict[str, Any]:
        return self.manifest["metrics"]


class Store:
    """Reading creates nothing, so a plan leaves no trace."""

    def __init__(self, project: Path) -> None:
        self.project = project
        self.root = project / ".lm_assets"

    def find(self, asset: str, fingerprint: str) -> Result | None:
        """The result, unless it was never built or has lost a file or part of one."""
        path = self._result_path(asset, fingerprint)
        manifest = self._read(path / MANIFEST)
        try:
            whole = manifest and all(
                (path / name).stat().st_size == file["bytes"] for name, file in manifest["files"].items()
            )
        except FileNotFoundError:
            return None
        return Result(path, manifest) if whole else None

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
        write_json(draft / MANIFEST, manifest)
        final = self._result_path(manifest["asset"], manifest["fingerprint"])
        shutil.rmtree(final, ignore_errors=True)  # Only a damaged result is ever in the way.
        publish_folder(draft, final)
        return Result(final, manifest)

    def run_folder(self, fingerprint: str) -> Path:
        """Holds a training run's checkpoints and tracker files. It survives a failed build."""
        return self.root / "runs" / fingerprint

    def output_path(self, recipe: str, asset: str) -> Path:
        return self.project / "outputs" / recipe / asset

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
            self._write(self._builds_path(recipe, ".json"), {"assets": assets})
            with self._builds_path(recipe, ".history.jsonl").open("a") as history:
                stamp = {"format_version": FORMAT_VERSION, "time": _now()}
                history.writelines(json.dumps(stamp | record) + "\n" for record in new)

    def pin(self, name: str) -> dict[str, Any] | None:
        return self._read(self._pin_path(name))

    def set_pin(self, name: str, pin: dict[str, Any]) -> None:
        if self.pin(name) is None:
            self._write(self._pin_path(name), {"name": name, **pin})

    def baseline(self, fingerprint: str) -> dict[str, Any] | None:
        """What an untrained model scored, which every run on the same model and data starts from."""
        return (self._read(self._baseline_path(fingerprint)) or {}).get("figures")

    def set_baseline(self, fingerprint: str, figures: dict[str, Any]) -> None:
        self._write(self._baseline_path(fingerprint), {"figures": figures})

    @cached_property
    def file_hashes(self) -> FileHashes:
        return FileHashes((self._read(self.root / "file_hashes.json") or {}).get("files", {}))

    def save_file_hashes(self) -> None:
        if self.file_hashes.changed:
            self._write(self.root / "file_hashes.json", {"files": self.file_hashes.known})
            self.file_hashes.changed = False

    def _result_path(self, asset: str, fingerprint: str) -> Path:
        return self.root / "results" / asset / fingerprint

    def _builds_path(self, recipe: str, suffix: str) -> Path:
        return self.root / "builds" / f"{recipe}{suffix}"

    def _baseline_path(self, fingerprint: str) -> Path:
        return self.root / "baselines" / f"{fingerprint}.json"

    def _pin_path(self, name: str) -> Path:
        return self.root / "pins" / f"{hash_value(name)}.json"

    def _write(self, path: Path, value: dict[str, Any]) -> None:
        write_json(path, {"format_version": FORMAT_VERSION, **value})

    def _read(self, path: Path) -> Any:
        value = read_json(path)
        if value and value.get("format_version", 0) > FORMAT_VERSION:
            raise UserError(f"{path} was written by a newer lm_assets; upgrade to read it.")
        return value


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
