"""Each step's sampled answers and their rewards. They lie beside the checkpoints, and so outlive a stop."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lm_assets.store.atomic import read_json, write_json
from lm_assets.store.fenced_folder import FencedFolder
from lm_assets.store.result import SAMPLES

Sample = dict[str, Any]


class SampleLog:
    def __init__(self, run: Path, url: str | None) -> None:
        self.folder, self.shared = run / "samples", FencedFolder(url, "samples") if url else None
        self._keys: dict[str, str] = {}

    def add(self, step: int, samples: list[Sample]) -> None:
        if self.shared:
            self.shared.remote.write_json(self.shared.own(f"{step}.json"), samples)
            self._keys.clear()
        else:
            write_json(self.folder / f"{step}.json", samples)

    def read(self, step: int) -> list[Sample]:
        name = f"{step}.json"
        if not self.shared:
            return read_json(self.folder / name) or []
        self._keys = self._keys or {entry.name: entry.key for entry in self.shared.entries()}
        return self.shared.remote.read_json(self._keys.get(name, name)) or []

    def save(self, output: Path, steps: int) -> None:
        with (output / SAMPLES).open("w") as out:
            for step in range(1, steps + 1):
                out.writelines(json.dumps(sample) + "\n" for sample in self.read(step))


def read_samples(result: Path) -> Iterator[Sample]:
    with (result / SAMPLES).open() as lines:
        yield from map(json.loads, lines)
