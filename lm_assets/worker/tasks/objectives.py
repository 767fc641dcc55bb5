"""Makes a training job's objective."""

from collections import Counter
from typing import Any

from lm_assets.data.dataset.order import shuffled
from lm_assets.data.tokenizing.sides import Side
from lm_assets.models.network import Network
from lm_assets.progress import Log
from lm_assets.training.objectives.cross_entropy import CrossEntropy
from lm_assets.training.objectives.objective import Objective
from lm_assets.training.objectives.preference import Preference
from lm_assets.training.objectives.reference import ReferenceScores
from lm_assets.worker.job import Job, TrainTask

_ROWS_COUNTED, _LOPSIDED = 2000, 1.5


def create_objective(job: Job[TrainTask], network: Network, tokenizer: Any, log: Log) -> Objective:
    """The network is still the base, with no adapter."""
    task = job.task
    if task.objective.type == "kto":
        _warn_of_lopsided_thumbs(task, log)
    if task.objective.compares:
        return Preference(task.objective, ReferenceScores(task.reference) if task.reference else None)
    return CrossEntropy()


def _warn_of_lopsided_thumbs(task: TrainTask, log: Log) -> None:
    examples, settings = task.data.examples("train"), task.objective
    sample = shuffled(len(examples), 0, 0)[:_ROWS_COUNTED].tolist()
    counts = Counter(side for index in sample for side in {segment.side for segment in examples[index]})
    good, bad = counts[Side.CHOSEN], counts[Side.REJECTED]
    weighed = good * settings.desirable_weight, bad * settings.undesirable_weight
    if max(weighed) <= _LOPSIDED * min(weighed):
        return
    remedy = "Add answers of the other kind."
    if good and bad:
        key, weight = (
            ("undesirable", weighed[0] / bad) if weighed[0] > weighed[1] else ("desirable", weighed[1] / good)
        )
        remedy = f"`objective.{key}_weight: {weight:.3g}` gives the two kinds equal weight."
    log(f"The labels are lopsided: {good / (good + bad):.0%} of the answers are good. {remedy}")
