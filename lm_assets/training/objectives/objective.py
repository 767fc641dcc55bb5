"""What the loop asks of an objective: which sequences a step needs, and the loss on them."""

from pathlib import Path

from lm_assets.data.dataset.index import Examples
from lm_assets.models.network import Network
from lm_assets.progress import Log
from lm_assets.training.step import Figures, Step


class Objective:
    """Every process calls `step` and `validate` with the same arguments, and must get the same rows."""

    prefetches = True
    """False where `step` runs the model. It is then called on the main thread, with that step's weights."""
    dropout = False
    neighbours = False
    """Whether a step also reads the example after each of its own."""

    def begin(self, network: Network) -> None:
        """Called with the weights that training starts from, before any checkpoint's are loaded."""

    def step(self, network: Network, number: int, examples: Examples, indices: list[int]) -> Step:
        """Called once for each step, even where its gradient has to be taken again."""
        raise NotImplementedError

    def validate(self, network: Network, examples: Examples, log: Log) -> tuple[float, Figures]:
        """The loss on held-out rows, and other figures."""
        raise NotImplementedError

    def implied(self, loss: float) -> Figures:
        """The figures that follow from a validation loss alone."""
        return {}

    def save(self, output: Path, steps: int) -> None:
        """Adds files of its own to the result. Only the main process calls this."""

    def start_training(self, network: Network) -> None:
        """Puts the model in the mode that its gradient is taken in."""
        network.model.train(self.dropout)
        if self.dropout:
            return
        # The routers' loss and gradient checkpointing are only on in training mode.
        network.model.training = True
        for module in network.model.modules():
            if getattr(module, "gradient_checkpointing", False):
                module.training = True
                own = vars(module)
                own |= {key: 0.0 for key, rate in own.items() if "dropout" in key and isinstance(rate, float)}
