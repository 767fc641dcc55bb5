"""Each step's sampled answers and their rewards. They lie beside the checkpoints, and so outlive a stop."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lm_assets.store.folder import open_folder
from lm_assets.store.result import SAMPLES

Sample = dict[str, Any]


class SampleLog:
    def __init__(self, run: Path, url: str | None) -> None:
        self._folder = open_folder(run, url, "samples")

    def add(self, step: int, samples: list[Sample]) -> None:
        self._folder.write_json(f"{step}.json", samples)

    def read(self, step: int) -> list[Sample]:
        return self._folder.read_json(f"{step}.json") or []

    def save(self, output: Path, steps: int) -> None:
        """The model's folder is copied and uploaded, so it names each row and holds none of its text."""
        with (output / SAMPLES).open("w") as out:
            for sample in (sample for step in range(1, steps + 1) for sample in self.read(step)):
                sample.pop("prompt", None)  # The stored steps of an older run have it.
                out.write(json.dumps(sample) + "\n")


def read_samples(result: Path) -> Iterator[Sample]:
    with (result / SAMPLES).open() as lines:
        yield from map(json.loads, lines)
