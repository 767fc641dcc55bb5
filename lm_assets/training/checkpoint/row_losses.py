"""The loss that training computed at each visit to an example, which `lm-assets suspects` ranks rows by.

Each checkpoint writes only the visits since the one before it, into a folder that outlives the checkpoints.
"""

from base64 import b64decode, b64encode
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from lm_assets.data.dataset.order import Budget, shuffled
from lm_assets.store.folder import open_folder
from lm_assets.store.result import ROW_LOSSES

VISIT = np.dtype([("step", "<u4"), ("example", "<u4"), ("loss", "<f4")])
"""An entry of a result's file. The loss is summed over the example's targets, or is that of its pair."""


class Visits(NamedTuple):
    """The losses of consecutive visits."""

    first: int
    """How many visits the run made before these."""
    losses: ArrayLike


class RowLossLog:
    def __init__(self, run: Path, url: str | None) -> None:
        self._folder = open_folder(run, url, "row_losses")

    def add(self, step: int, visits: Visits) -> None:
        """Stores the visits that led up to the checkpoint of `step`."""
        encoded = b64encode(np.asarray(visits.losses, VISIT["loss"]).tobytes()).decode()
        self._folder.write_json(f"{step}.json", {"first": visits.first, "losses": encoded})

    def copy(self, source: "RowLossLog", last_step: int) -> None:
        for step, visits in source._stored(last_step):
            self.add(step, visits)

    def save(self, output: Path, budget: Budget, last_step: int, unsaved: Visits | None) -> None:
        """Writes the result's file. It lacks the steps that an older release took, or that proved damaged."""
        losses = np.full(budget.total - budget.rows_after(last_step), np.nan, VISIT["loss"])
        stored = [visits for _, visits in self._stored(last_step)]
        for first, part in filter(None, [*stored, unsaved]):
            losses[first : first + np.size(part)] = part
        if not len(known := np.flatnonzero(~np.isnan(losses))):
            return
        epochs = range(known[-1] // budget.size + 1)
        order = np.concatenate([shuffled(budget.size, budget.train.seed, epoch) for epoch in epochs])
        columns = known // budget.train.batch_size + 1, order[known], losses[known]
        np.save(output / ROW_LOSSES, np.rec.fromarrays(columns, VISIT))

    def _stored(self, last_step: int) -> Iterator[tuple[int, Visits]]:
        steps = sorted(int(stem) for name in self._folder.names() if (stem := Path(name).stem).isdigit())
        for step in steps:
            if step <= last_step and (part := self._folder.read_json(f"{step}.json")):
                yield step, Visits(part["first"], np.frombuffer(b64decode(part["losses"]), VISIT["loss"]))
