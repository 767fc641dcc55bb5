"""Collects the loss of each of a step's examples on the device, to be read together with the step's loss."""

from collections.abc import Sequence

import numpy as np
import torch
from torch.nn.functional import pad

from lm_assets.models.batching.batches import MicroBatch
from lm_assets.models.batching.uploading import upload
from lm_assets.models.network import Network

# Targets' losses are added up as multiples of this, since a GPU adds floats in no fixed order.
_UNIT = 2.0**-24


class ExampleLosses:
    def __init__(self, network: Network, rows_per_example: Sequence[int]) -> None:
        self._examples = len(rows_per_example)
        self._example_of_row = np.repeat(np.arange(self._examples), rows_per_example)
        self.by_row = network.accumulator(len(self._example_of_row))
        """One for each of the step's rows. Those of other processes stay zero."""

    def set_rows(self, batch: MicroBatch, losses: torch.Tensor) -> None:
        """Takes a loss for each of the batch's rows. A repeated step overwrites its first attempt's."""
        rows = upload(batch.rows, losses.device, torch.long)
        self.by_row.index_copy_(0, rows, losses.detach().to(self.by_row.dtype))

    def set_targets(self, batch: MicroBatch, losses: torch.Tensor) -> None:
        """Takes a loss for each target of a batch whose rows are single sequences."""
        if len(losses) and batch.rows:
            running = pad((losses / _UNIT).long().cumsum(0), (1, 0))
            edges = upload(np.cumsum([0, *batch.target_counts]), losses.device)
            self.set_rows(batch, running.index_select(0, edges).diff() * _UNIT)

    def by_example(self, by_row: list[float]) -> list[float]:
        """Adds up each example's rows, from `by_row` as summed over all processes."""
        return np.bincount(self._example_of_row, by_row, self._examples).tolist()
