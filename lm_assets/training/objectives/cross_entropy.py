"""Supervised training: the mean loss of a step's targets."""

from lm_assets.data.dataset.index import Examples
from lm_assets.evaluation.intervals import perplexity
from lm_assets.inference.scoring import validation_loss
from lm_assets.models.network import Network
from lm_assets.progress import Log
from lm_assets.training.objectives.objective import Objective
from lm_assets.training.step import Figures, Step


class CrossEntropy(Objective):
    dropout = True

    def step(self, network: Network, number: int, examples: Examples, indices: list[int]) -> Step:
        return Step.of(network, [segment for index in indices for segment in examples[index]])

    def validate(self, network: Network, examples: Examples, log: Log) -> tuple[float, Figures]:
        return validation_loss(network, examples, log), {}

    def implied(self, loss: float) -> Figures:
        return {"perplexity": perplexity(loss)}
