"""Hands adapters to a vLLM server, through a folder that both can read."""

import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any
from uuid import uuid4

from lm_assets.errors import UserError
from lm_assets.inference.vllm.client import ServedModel, VllmClient
from lm_assets.models.export.one_rank import write_one_rank


class ServedAdapters:
    """Each adapter keeps a folder of its name while it is loaded, since vLLM may read it again."""

    def __init__(self, client: VllmClient, folder: Path, base: Path) -> None:
        self.client, self.folder, self._base = client, folder.resolve(), base
        self._loaded: set[str] = set()

    def load(self, adapter: Path) -> ServedModel:
        """Loads the one-rank form of a peft folder."""

        def write(folder: Path) -> None:
            try:
                write_one_rank(adapter, folder, self._base)
            except UserError as error:
                reason = str(error).removeprefix("serving_adapter: ")
                reason = reason.replace("Serve `merged_model`", "Remove the key")
                raise UserError(f"{self.client.recipe_key}: {reason}") from None

        return self.load_written(write)

    def load_written(self, write: Callable[[Path], Any]) -> ServedModel:
        """Loads what `write` puts in a folder. The name is new, as vLLM's prefix cache goes by the name."""
        folder = self.folder / f"lm-assets-{uuid4().hex[:16]}"
        folder.mkdir(parents=True)
        self._loaded.add(folder.name)
        write(folder)
        self.client.load(model := ServedModel(folder.name, folder))
        return model

    def unload(self, name: str) -> None:
        self.client.unload(name)
        shutil.rmtree(self.folder / name, ignore_errors=True)
        self._loaded.discard(name)

    def remove_leftovers(self) -> None:
        """Unloads what a killed job left. No other job may be using the folder."""
        for path in list(self.folder.glob("*")):
            self.unload(path.name)

    def close(self) -> None:
        if self._loaded:
            for name in list(self._loaded):
                self.unload(name)
            with suppress(OSError):
                self.folder.rmdir()
