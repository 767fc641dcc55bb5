"""Each step's rollouts and their rewards. They lie beside the checkpoints, and so outlive a stop."""

import json
from collections.abc import Iterator
from os.path import commonprefix
from pathlib import Path
from typing import Any

from lm_assets.store.folder import open_folder
from lm_assets.store.result import SAMPLES

Sample = dict[str, Any]
StoredTrajectory = dict[str, Any]
"""As `Trajectory.to_json` gives it."""

_TRAJECTORY = "trajectory"


class SampleLog:
    def __init__(self, run: Path, url: str | None) -> None:
        self._folder = open_folder(run, url, "samples")

    def add(self, step: int, samples: list[Sample], trajectories: list[StoredTrajectory]) -> None:
        """Each sequence is written without the leading ids that it shares with the one before."""
        before, entries = list[int](), []
        for sample, trajectory in zip(samples, trajectories, strict=True):
            segments = []
            for ids, *rest in trajectory["segments"]:
                shared = len(commonprefix([before, ids]))  # noqa: RUF071
                segments.append([shared, ids[shared:], *rest])
                before = ids
            entries.append(sample | {_TRAJECTORY: trajectory | {"segments": segments}})
        self._folder.write_json(f"{step}.json", entries)

    def trajectories(self, step: int) -> list[StoredTrajectory]:
        """Empty for a step that is not stored, is damaged, or has only its samples."""
        before, trajectories = list[int](), []
        for trajectory in filter(None, (entry.get(_TRAJECTORY) for entry in self._read(step))):
            segments = []
            for shared, ids, *rest in trajectory["segments"]:
                segments.append([before := before[:shared] + ids, *rest])
            trajectories.append(trajectory | {"segments": segments})
        return trajectories

    def take_over(self, other: "SampleLog", steps: int) -> None:
        """Replaces its steps by the first ones of another run."""
        self.remove_after(steps)
        for step in range(1, steps + 1):
            self._folder.write_json(f"{step}.json", other._read(step))

    def remove_after(self, step: int) -> None:
        self._folder.remove(name for name in self._folder.names() if int(name.removesuffix(".json")) > step)

    def save(self, output: Path, steps: int) -> None:
        """The model's folder is copied and uploaded, so it names each row and holds none of its text."""
        with (output / SAMPLES).open("w") as out:
            for sample in (sample for step in range(1, steps + 1) for sample in self._read(step)):
                sample.pop(_TRAJECTORY, None)
                sample.pop("prompt", None)  # The stored steps of an older run have it.
                out.write(json.dumps(sample) + "\n")

    def _read(self, step: int) -> list[Sample]:
        return self._folder.read_json(f"{step}.json") or []


def read_samples(result: Path) -> Iterator[Sample]:
    with (result / SAMPLES).open() as lines:
        yield from map(json.loads, lines)
