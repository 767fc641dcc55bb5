"""What the loop asks of an objective: which sequences a step needs, and the loss on them."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np

from lm_assets.data.dataset.index import Examples
from lm_assets.data.dataset.order import Budget, shuffled
from lm_assets.data.dataset.remote_examples import RemoteExamples, in_batches, read_ahead
from lm_assets.models.network import Network
from lm_assets.progress import Log, Progress
from lm_assets.training.out_of_memory import retrying
from lm_assets.training.step import Figures, Step

Splits = tuple[Examples, Examples]
"""The training examples, and the held-out ones."""
ROWS_AT_ONCE = 32
"""How many rows each process takes at a time, outside a step."""


class Objective:
    """Every process calls `step` and `validate` with the same arguments, and must get the same rows."""

    prefetches = True
    """False where `step` runs the model. It is then called on the main thread, with that step's weights."""
    dropout = False
    neighbours = False
    """Whether a step also reads the example that follows each of its examples."""

    def check_data(self, network: Network, budget: Budget, splits: Splits, log: Log) -> None:
        """Refuses data that it could not train on, or warns of it, before anything costly runs."""

    def begin(self, network: Network) -> None:
        """Called with the weights that training starts from, before any checkpoint's are loaded."""

    def step(self, network: Network, number: int, examples: Examples, indices: list[int]) -> Step:
        """Called once for each step, even where its gradient has to be taken again."""
        raise NotImplementedError

    def validate(self, network: Network, examples: Examples, log: Log) -> tuple[float, Figures]:
        """The loss on held-out rows, and other figures."""
        raise NotImplementedError

    def validate_within_memory(self, network: Network, examples: Examples, log: Log) -> tuple[float, Figures]:
        return retrying(partial(self.validate, network, examples, log), network, "validation", log)

    def implied(self, loss: float) -> Figures:
        """The figures that follow from a validation loss alone."""
        return {}

    def save(self, output: Path, steps: int) -> None:
        """Adds the objective's files to the result. Only the main process calls this."""

    def close(self) -> None:
        """Ends any processes that it started. It is called however the run ends."""

    def start_training(self, network: Network) -> None:
        """Puts the model in the mode that its gradient is taken in."""
        network.model.train(self.dropout)
        network.model.training = True  # The routers' loss is only on in training mode.


def validation_batches(
    network: Network, examples: Examples, log: Log, rows: int = ROWS_AT_ONCE
) -> Iterator[Sequence[int]]:
    """The indices of all held-out examples, in batches of `rows` for each process. It logs the progress."""
    progress, size = Progress(log, "Validating", len(examples)), rows * network.group.world_size
    for indices in read_ahead(examples, in_batches(range(len(examples)), size), network.group):
        yield indices
        progress.update(indices[-1] + 1)


def rows_to_check(examples: Examples, budget: Budget) -> np.ndarray:
    """All rows in the order of training, or from object storage only those that the run reaches."""
    order = shuffled(len(examples), budget.train.seed, 0)
    return order[: budget.total] if isinstance(examples, RemoteExamples) else order


def fetched_rows(network: Network, examples: Examples, rows: Sequence[int]) -> Iterator[int]:
    """Gives each of `rows` once its example can be read."""
    return chain.from_iterable(read_ahead(examples, in_batches(rows, 256), network.group))
