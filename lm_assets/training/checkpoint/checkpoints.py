"""Checkpoints: each is whole or is passed over. They lie in a run's folder, or in object storage."""

import json
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lm_assets.errors import UserError
from lm_assets.progress import Log
from lm_assets.store.atomic import publish_folder, read_json, remove_folder, write_json
from lm_assets.store.fenced_folder import Entry, FencedFolder
from lm_assets.store.hashing import hash_file, hash_value
from lm_assets.store.leases import LeaseLost

if TYPE_CHECKING:  # It imports torch.
    from lm_assets.models.distributed.process_group import ProcessGroup

FORMAT_VERSION = 3
"""That of a checkpoint with `shard_files`. Any other is written as 2, which older releases read too."""
_STATE, _SHARD = "state.json", ".safetensors"

Saved = tuple[dict[str, Any], list[dict[str, Any]]]


class _Damaged(Exception):
    pass


class Checkpoints:
    def __init__(self, run: Path, url: str | None = None) -> None:
        self.folder = run / "checkpoints"
        self.shared = FencedFolder(url, "checkpoints") if url else None

    def save(
        self, step: int, state: dict[str, Any], tensors: dict[str, Any], group: "ProcessGroup | None"
    ) -> None:
        """Each entry of `tensors` becomes a file, is one, or writes one. Each of a `group` brings its own."""
        name, files = checkpoint_name(step), {}
        draft = self.folder / f".{name}"
        if self.shared:
            self.shared.check()
        try:
            for part, value in tensors.items():
                files[part] = _write(value, path := draft / _file_name(part))
                if self.shared:
                    self.shared.remote.upload(path, self.shared.own(f"{name}/{path.name}"))
                    path.unlink()
        except OSError as error:
            shutil.rmtree(draft, ignore_errors=True)
            raise UserError(
                f"Step {step} could not be saved ({error.strerror}). Make room on the disk; "
                "the same command then carries on from the last checkpoint."
            ) from None
        if group:
            files = {part: digest for own in group.all_gather(files) for part, digest in own.items()}
            if not group.is_main:
                return
        version = FORMAT_VERSION if any(part.endswith(_SHARD) for part in files) else 2
        saved = {"format_version": version, "files": files, "state": state, "hash": hash_value(state)}
        if self.shared:
            return _commit(self.shared, name, saved)
        write_json(draft / _STATE, saved)
        shutil.rmtree(self.folder / name, ignore_errors=True)  # Only a damaged one is ever in the way.
        publish_folder(draft, self.folder / name)

    def copy(self, source: "Checkpoints", step: int, state: dict[str, Any]) -> bool:
        """Takes another run's tensors, unless they are damaged."""
        with source.opened(checkpoint_name(step)) as whole:
            if whole:
                self.save(step, state, whole[1], None)
        return bool(whole)

    def state(self, step: int) -> dict[str, Any] | None:
        """Its tensors are not read, and so may yet prove damaged."""
        saved = self._index(self._place(checkpoint_name(step)))
        return saved and saved["state"]

    def latest(self, log: Log, group: "ProcessGroup | None" = None, sharded: bool = False) -> Saved | None:
        """The state, and the tensors. All of a `group` get the same, or if `sharded` may get their own rows.

        Format 2 in parts gives the tensors of each process that saved one.
        """
        share = (group.process_rank, group.world_size) if group and sharded else (0, 1)
        damaged: set[str] = set()
        disagreements = 0
        while disagreements < 3:  # A former holder of the lease may add or drop one while they look.
            name = next((own for own in self.names() if own not in damaged), None)
            found = self._load(name, share) if name else None
            seen = name, found and hash_value(found[0])
            names, hashes = map(set, zip(*(group.all_gather(seen) if group else [seen]), strict=True))
            if name and len(names) == 1 and None in hashes:
                log(f"Passing over the damaged checkpoint {name}.")
                damaged.add(name)
            elif len(names) == len(hashes) == 1:
                return found
            else:
                disagreements += 1
        raise UserError("The workers find different checkpoints; check that all reach the same storage.")

    def _load(self, name: str, share: tuple[int, int]) -> Saved | None:
        import torch

        with suppress(_Damaged), self._reading(name) as (saved, fetch):
            parts: dict[int, dict[str, Any]] = {}
            for part in (own for own in saved["files"] if not own.endswith(_SHARD)):
                kind, _, owner = part.partition(".")
                loaded = torch.load(fetch(part), "cpu", weights_only=True, mmap=bool(owner))
                if saved["format_version"] >= 3:
                    from lm_assets.training.checkpoint import shard_files

                    loaded = shard_files.fill(kind, loaded, saved["files"], fetch, share)
                parts.setdefault(int(owner or 0), {})[kind] = loaded
            return saved["state"], [parts[owner] for owner in sorted(parts)]
        return None

    @contextmanager
    def opened(self, name: str) -> Iterator[tuple[dict[str, Any], dict[str, Path]] | None]:
        """Its state and its files, or None unless all of it is as it was written."""
        with ExitStack() as stack:
            whole = None
            with suppress(_Damaged):
                saved, fetch = stack.enter_context(self._reading(name))
                whole = saved["state"], {part: fetch(part) for part in saved["files"]}
            yield whole

    @contextmanager
    def _reading(self, name: str) -> Iterator[tuple[dict[str, Any], Callable[[str], Path]]]:
        """Its index, and a function that gives one of its files, checked."""
        if not (saved := self._index(place := self._place(name))):
            raise _Damaged

        def fetch(part: str) -> Path:
            path = Path(at, _file_name(part))
            with suppress(FileNotFoundError):
                if self.shared:
                    self.shared.remote.download(f"{place}/{path.name}", path)
                if hash_file(path) == saved["files"][part]:
                    return path
            raise _Damaged

        if self.shared:
            self.folder.mkdir(parents=True, exist_ok=True)
        with (
            tempfile.TemporaryDirectory(prefix=".", dir=self.folder)
            if self.shared
            else nullcontext(self.folder / name) as at
        ):
            yield saved, fetch

    def _place(self, name: str) -> str:
        """Its folder. In storage, several holders of the run's lease may each have saved that step."""
        terms = _committed(self.shared.entries()) if self.shared else {}
        return Entry(terms.get(name, 1), name).key

    def _index(self, place: str) -> dict[str, Any] | None:
        key = f"{place}/{_STATE}"
        saved = self.shared.remote.read_json(key) if self.shared else read_json(self.folder / key)
        if not (isinstance(saved, dict) and {"format_version", "files", "state"} <= saved.keys()):
            return None
        if saved["format_version"] > FORMAT_VERSION:
            raise UserError(
                f"{self.folder / place} was written by a newer lm_assets; upgrade to resume from it."
            )
        # Version 1 has no hash of its state.
        return (
            saved if saved["format_version"] == 1 or saved.get("hash") == hash_value(saved["state"]) else None
        )

    def state_file(self, name: str) -> bytes:
        if self.shared:
            return json.dumps(self.shared.remote.read_json(f"{self._place(name)}/{_STATE}")).encode()
        return (self.folder / name / _STATE).read_bytes()

    def names(self) -> list[str]:
        """Newest first."""
        return list(map(checkpoint_name, self.steps()))

    def steps(self) -> list[int]:
        """Newest first."""
        if self.shared:
            return _steps(_committed(self.shared.entries()))
        return _steps(path.name for path in self.folder.glob("*"))

    def keep(self, count: int | str, up_to: float = float("inf"), also: int | None = None) -> None:
        """Keeps the newest `count`. One past the step `up_to` is damaged, or the run would be there."""
        entries = self.shared.entries() if self.shared else []  # One listing decides all.
        terms = _committed(entries)
        usable = [step for step in (_steps(terms) if self.shared else self.steps()) if step <= up_to]
        newest = usable if isinstance(count, str) else usable[:count]
        kept = {checkpoint_name(step) for step in usable if step in newest or step == also}
        # Once a successor has written, what to keep of the earlier terms is for it to say.
        if self.shared and all(entry.term <= self.shared.term for entry in entries):
            wanted = {(terms[name], name) for name in kept}
            dropped = [entry for entry in entries if (entry.term, entry.name.partition("/")[0]) not in wanted]
            for states in (True, False):
                self.shared.remove([own for own in dropped if own.name.endswith(f"/{_STATE}") == states])
        for path in list(self.folder.glob("*")):
            if path.name not in kept:
                remove_folder(path)


def checkpoint_name(step: int) -> str:
    return f"step-{step:08d}"


def _file_name(part: str) -> str:
    return part if part.endswith(_SHARD) else f"{part}.pt"


def _steps(names: Iterable[str]) -> list[int]:
    found = (re.fullmatch(r"step-(\d{8})", name) for name in names)
    return sorted((int(match[1]) for match in found if match), reverse=True)


def _committed(entries: list[Entry]) -> dict[str, int]:
    """The latest term that has saved each checkpoint to its end."""
    return {name.removesuffix(f"/{_STATE}"): term for term, name in entries if name.endswith(f"/{_STATE}")}


def _commit(shared: FencedFolder, name: str, saved: dict[str, Any]) -> None:
    shared.remote.write_json(shared.own(f"{name}/{_STATE}"), saved)
    try:
        shared.check()
    except LeaseLost:
        own = [e for e in shared.entries() if e.term == shared.term and e.name.startswith(f"{name}/")]
        if len(own) <= len(saved["files"]):  # The successor has cleared some away, so it would look damaged.
            shared.remove(own)
        raise


def _write(value: Any, path: Path) -> str:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)  # What a kill left here may be a link to another run's file.
    if isinstance(value, Path):
        try:
            path.hardlink_to(value)
        except OSError:  # The file system has no links.
            shutil.copyfile(value, path)
        return hash_file(path)
    if callable(value):
        value(path)
        return hash_file(path)
    import torch

    with path.open("wb") as file:
        try:
            torch.save(value, file)
        except RuntimeError as error:  # torch meets a full disk again as it closes the file.
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None
    return hash_file(path)
