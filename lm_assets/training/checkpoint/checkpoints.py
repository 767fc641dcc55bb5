"""A run's checkpoints. Each lists the hashes of its files, so that a damaged one is passed over."""

import json
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lm_assets.errors import UserError
from lm_assets.progress import Log
from lm_assets.store.folder import open_folder
from lm_assets.store.hashing import hash_file, hash_value
from lm_assets.training.checkpoint.row_losses import RowLossLog, Visits

if TYPE_CHECKING:  # It imports torch.
    from lm_assets.models.distributed.process_group import ProcessGroup

FORMAT_VERSION = 3
"""The format of a checkpoint with `shard_files`. One without them is written as format 2."""
_SHARD = ".safetensors"

Saved = tuple[dict[str, Any], list[dict[str, Any]]]
"""A run's state, and its tensors. Only a sharded checkpoint of format 2 has several sets of tensors."""


class _Damaged(Exception):
    pass


class Checkpoints:
    def __init__(self, run: Path, url: str | None = None) -> None:
        self.folder = open_folder(run, url, "checkpoints")
        self.row_losses = RowLossLog(run, url)

    def save(
        self,
        step: int,
        state: dict[str, Any],
        tensors: dict[str, Any],
        group: "ProcessGroup | None",
        visits: Visits | None = None,
    ) -> None:
        """A value of `tensors` is a path to link, a function that writes a file, or input for `torch.save`.

        With a `group`, every process calls this with its part of the files. `visits` are those since the
        last checkpoint.
        """
        name, hashes = checkpoint_name(step), {}
        draft = self.folder.path / f".{name}"
        self.folder.check_lease()
        try:
            if visits:
                self.row_losses.add(step, visits)
            for part, value in tensors.items():
                _write(value, path := draft / _file_name(part))
                hashes[part] = hash_file(path)
                self.folder.stage(name, path)
        except OSError as error:
            shutil.rmtree(draft, ignore_errors=True)
            raise UserError(
                f"Step {step} could not be saved ({error.strerror}). Make room on the disk; "
                "the same command then carries on from the last checkpoint."
            ) from None
        if group:
            hashes = {part: digest for each in group.all_gather(hashes) for part, digest in each.items()}
            if not group.is_main:
                return
        version = FORMAT_VERSION if any(part.endswith(_SHARD) for part in hashes) else 2
        index = {"format_version": version, "files": hashes, "state": state, "hash": hash_value(state)}
        self.folder.publish(name, draft, index, len(hashes))

    def copy(self, source: "Checkpoints", step: int, state: dict[str, Any]) -> bool:
        """Saves another run's tensors of that step with `state`. Returns False if they are damaged."""
        with source.opened(checkpoint_name(step)) as intact:
            if intact:
                self.row_losses.copy(source.row_losses, step)
                self.save(step, state, intact[1], None)
        return bool(intact)

    def state(self, step: int) -> dict[str, Any] | None:
        """The run's state at that step. The tensors are not read, and so may yet prove damaged."""
        with suppress(_Damaged), self._reading(checkpoint_name(step)) as (index, _):
            return index["state"]
        return None

    def latest(self, log: Log, group: "ProcessGroup | None" = None, sharded: bool = False) -> Saved | None:
        """The newest checkpoint that is intact for every process. If `sharded`, each loads only its rows."""
        share = (group.process_rank, group.world_size) if group and sharded else (0, 1)
        damaged: set[str] = set()
        disagreements = 0
        while disagreements < 3:  # A former holder of the lease may add or drop one while they look.
            name = next((name for name in self.names() if name not in damaged), None)
            saved = self._load(name, share) if name else None
            seen = name, saved and hash_value(saved[0])
            names, hashes = map(set, zip(*(group.all_gather(seen) if group else [seen]), strict=True))
            if name and len(names) == 1 and None in hashes:
                log(f"Passing over the damaged checkpoint {name}.")
                damaged.add(name)
            elif len(names) == len(hashes) == 1:
                return saved
            else:
                disagreements += 1
        raise UserError("The workers find different checkpoints; check that all reach the same storage.")

    def _load(self, name: str, share: tuple[int, int]) -> Saved | None:
        import torch

        from lm_assets.training.checkpoint import shard_files

        with suppress(_Damaged), self._reading(name) as (index, fetch):
            by_process: dict[int, dict[str, Any]] = {}
            for part in (part for part in index["files"] if not part.endswith(_SHARD)):
                kind, _, process = part.partition(".")
                loaded = torch.load(fetch(part), "cpu", weights_only=True, mmap=bool(process))
                filled = shard_files.fill(kind, loaded, index["files"], fetch, share)
                by_process.setdefault(int(process or 0), {})[kind] = filled
            return index["state"], [by_process[process] for process in sorted(by_process)]
        return None

    @contextmanager
    def opened(self, name: str) -> Iterator[tuple[dict[str, Any], dict[str, Path]] | None]:
        """Gives a checkpoint's state and the paths of its files, or None if any of it is damaged."""
        with ExitStack() as stack:
            intact = None
            with suppress(_Damaged):
                index, fetch = stack.enter_context(self._reading(name))
                intact = index["state"], {part: fetch(part) for part in index["files"]}
            yield intact

    @contextmanager
    def _reading(self, name: str) -> Iterator[tuple[dict[str, Any], Callable[[str], Path]]]:
        """Gives a checkpoint's index, and a function that fetches one of its files and checks the hash."""

        def checked(part: str) -> Path:
            with suppress(FileNotFoundError):
                if hash_file(path := fetch(_file_name(part))) == index["files"][part]:
                    return path
            raise _Damaged

        with self.folder.open(name) as (index, fetch):
            if not (isinstance(index, dict) and {"format_version", "files", "state"} <= index.keys()):
                raise _Damaged
            if index["format_version"] > FORMAT_VERSION:
                path = self.folder.path / name
                raise UserError(f"{path} was written by a newer lm_assets; upgrade to resume from it.")
            # Format 1 has no hash of its state.
            if index["format_version"] != 1 and index.get("hash") != hash_value(index["state"]):
                raise _Damaged
            yield index, checked

    def state_file(self, name: str) -> bytes:
        """The content of a checkpoint's state.json."""
        with self.folder.open(name) as (index, _):
            return (json.dumps(index, indent=2) + "\n").encode()

    def names(self) -> list[str]:
        """Newest first."""
        return list(map(checkpoint_name, self.steps()))

    def steps(self) -> list[int]:
        """Newest first."""
        return _steps(self.folder.subfolders())

    def keep(self, count: int | str, up_to: float = float("inf"), also: int | None = None) -> None:
        """Removes all but the newest `count` and that of the step `also`.

        One past the step `up_to` is removed too: it is damaged, or the run would have resumed from it.
        """

        def choose(names: list[str]) -> set[str]:
            usable = [step for step in _steps(names) if step <= up_to]
            newest = usable if isinstance(count, str) else usable[:count]
            return {checkpoint_name(step) for step in usable if step in newest or step == also}

        self.folder.retain(choose)


def checkpoint_name(step: int) -> str:
    return f"step-{step:08d}"


def _file_name(part: str) -> str:
    return part if part.endswith(_SHARD) else f"{part}.pt"


def _steps(names: Iterable[str]) -> list[int]:
    matches = (re.fullmatch(r"step-(\d{8})", name) for name in names)
    return sorted((int(match[1]) for match in matches if match), reverse=True)


def _write(value: Any, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)  # What a kill left here may be a link to another run's file.
    if isinstance(value, Path):
        try:
            path.hardlink_to(value)
        except OSError:  # The file system has no links.
            shutil.copyfile(value, path)
    elif callable(value):
        value(path)
    else:
        import torch

        with path.open("wb") as file:
            try:
                torch.save(value, file)
            except RuntimeError as error:  # torch meets a full disk again as it closes the file.
                raise error.__context__ if isinstance(error.__context__, OSError) else error from None
