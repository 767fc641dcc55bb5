"""A model's predictions so far, by question, so that none is computed twice."""

from pathlib import Path
from typing import Any

from lm_assets.store.atomic import read_json, write_json
from lm_assets.store.hashing import hash_value
from lm_assets.store.remote import Remote


class PredictionCache:
    """Each batch is a file named by its content, so a damaged one is passed over."""

    def __init__(self, run: Path, url: str | None) -> None:
        self.folder, self.remote = run / "answers", Remote(f"{url}/answers") if url else None
        self.known: dict[str, Any] = {}
        for name in self.remote.listing() if self.remote else [p.name for p in self.folder.glob("*.json")]:
            batch = self.remote.read_json(name) if self.remote else read_json(self.folder / name)
            if name == f"{hash_value(batch)}.json":
                self.known |= batch

    def add(self, batch: dict[str, Any]) -> None:
        self.known |= batch
        name = f"{hash_value(batch)}.json"
        if self.remote:
            self.remote.write_json(name, batch)
        else:
            write_json(self.folder / name, batch)
