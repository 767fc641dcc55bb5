"""A model's predictions so far, by question, so that none is computed twice."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from lm_assets.store.folder import open_folder
from lm_assets.store.hashing import hash_value


class PredictionCache:
    """Each batch is a file named by the hash of its content, so a damaged one is passed over."""

    def __init__(
        self, run: Path, url: str | None, name: str = "answers", prefer: Callable[[Any], Any] = lambda _: 0
    ) -> None:
        """Of two entries with one key, it takes the one for which `prefer` gives more."""
        self._folder = open_folder(run, url, name)
        self.known: dict[str, Any] = {}
        for file in self._folder.names():
            if file == f"{hash_value(batch := self._folder.read_json(file))}.json":
                for key, entry in batch.items():
                    self.known[key] = max(entry, self.known.get(key, entry), key=prefer)

    def add(self, batch: dict[str, Any]) -> None:
        self.known |= batch
        self._folder.write_json(f"{hash_value(batch)}.json", batch)
