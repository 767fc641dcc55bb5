"""Checkpoints: each is whole or is passed over."""

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lm_assets.errors import UserError
from lm_assets.progress import Log
from lm_assets.store.atomic import aside, publish_folder, read_json, write_json
from lm_assets.store.hashing import hash_file

FORMAT_VERSION = 1
_STATE = "state.json"


class Checkpoints:
    def __init__(self, run: Path) -> None:
        self.folder = run / "checkpoints"

    def save(self, step: int, state: dict[str, Any], tensors: dict[str, Any]) -> None:
        """Each entry of `tensors` becomes a file."""
        import torch

        final = self.folder / f"step-{step:08d}"
        draft = aside(final)
        draft.mkdir(parents=True)
        for name, value in tensors.items():
            with (draft / f"{name}.pt").open("wb") as file:
                torch.save(value, file)
        files = {name: hash_file(draft / f"{name}.pt") for name in tensors}
        write_json(draft / _STATE, {"format_version": FORMAT_VERSION, "files": files, "state": state})
        shutil.rmtree(final, ignore_errors=True)  # Only a damaged one is ever in the way.
        publish_folder(draft, final)

    def latest(self, log: Log) -> tuple[dict[str, Any], dict[str, Any]] | None:
        import torch

        for path in self._newest_first():
            saved = read_json(path / _STATE)
            if saved and saved["format_version"] > FORMAT_VERSION:
                raise UserError(f"{path} was written by a newer lm_assets; upgrade to resume from it.")
            files = {name: path / f"{name}.pt" for name in saved["files"]} if saved else {}
            if saved and all(
                f.exists() and hash_file(f) == saved["files"][name] for name, f in files.items()
            ):
                return saved["state"], {
                    name: torch.load(f, "cpu", weights_only=True) for name, f in files.items()
                }
            log(f"Passing over the damaged checkpoint {path.name}.")
        return None

    def keep(self, count: int | str, up_to: float = float("inf")) -> None:
        """Keeps the newest `count`. One past the step `up_to` is damaged, or the run would be there."""
        usable = [path for path in self._newest_first() if int(path.name.removeprefix("step-")) <= up_to]
        kept = usable if isinstance(count, str) else usable[:count]
        for path in self.folder.glob("*"):
            if path not in kept:
                shutil.rmtree(path, ignore_errors=True)

    def _newest_first(self) -> Iterator[Path]:
        return iter(sorted(self.folder.glob("step-" + "[0-9]" * 8), reverse=True))
