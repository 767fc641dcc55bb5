"""Makes a training job's objective."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from transformers import AutoTokenizer

from lm_assets.data.dataset.index import Examples
from lm_assets.data.dataset.order import Budget, shuffled
from lm_assets.data.dataset.remote_examples import RemoteExamples, in_batches, read_ahead
from lm_assets.data.tokenizing.sides import Side
from lm_assets.errors import UserError
from lm_assets.inference.generating import stop_tokens
from lm_assets.inference.generator import Generator
from lm_assets.models.families.context import context_length
from lm_assets.models.hardware.precision import torch_dtype
from lm_assets.models.loading import load_model, read_config
from lm_assets.models.network import Network
from lm_assets.progress import Log
from lm_assets.training.objectives.cross_entropy import CrossEntropy
from lm_assets.training.objectives.distillation import Distillation
from lm_assets.training.objectives.grpo import Grpo
from lm_assets.training.objectives.objective import Objective
from lm_assets.training.objectives.preference import Preference
from lm_assets.training.objectives.reference import ReferenceScores
from lm_assets.training.rollouts.sample_log import SampleLog
from lm_assets.training.rollouts.sampler import Sampler
from lm_assets.worker.job import Job, TrainTask

_ROWS_COUNTED, _LOPSIDED, _ROWS_AT_ONCE = 2000, 1.5, 256


def create_objective(job: Job[TrainTask], network: Network, tokenizer: Any, log: Log) -> Objective:
    """The network is still the base, with no adapter."""
    task = job.task
    if task.objective.type == "kto":
        _warn_of_lopsided_thumbs(job, network, log)
    if task.objective.compares:
        return Preference(task.objective, ReferenceScores(task.reference) if task.reference else None)
    if task.objective.type == "sft":
        return CrossEntropy()
    stops = stop_tokens(network.model, tokenizer, task.data.conversations)
    sampler = Sampler(Generator(network, stops), task.objective, job.train.seed)
    if task.teacher:
        return Distillation(sampler, _teacher(job, task.teacher, network, tokenizer))
    examples, held_out = map(task.data.examples, ("train", "validation"))
    for split, rows in ((examples, np.sort(_surveyed(job, examples))), (held_out, np.arange(len(held_out)))):
        for prompt in map(split.prompt, _at_hand(split, rows.tolist(), network)):
            for reward in task.rewards:
                reward.check(prompt)
    return Grpo(sampler, task.rewards, tokenizer, SampleLog(task.run.path, task.run.url))


def _teacher(job: Job[TrainTask], folder: Path, student: Network, tokenizer: Any) -> Network:
    trusted, length = job.model.trust_remote_code, student.max_length
    theirs = AutoTokenizer.from_pretrained(folder, trust_remote_code=trusted).get_vocab()
    if differing := sorted(
        (at, token) for token, at in tokenizer.get_vocab().items() if theirs.get(token) != at
    ):
        raise UserError(
            f"objective.teacher: has another vocabulary: {len(differing):,} of the student's tokens, such as "
            f"{differing[0][1]!r}, have another id there or none. Name a model with the student's tokenizer."
        )
    if (context := context_length(read_config(folder)) or length) < length:
        raise UserError(
            f"objective.teacher: has a context of {context:,} tokens; lower `data.max_length` to that."
        )
    try:
        model = load_model(folder, torch_dtype(job.train.precision), student.device, trusted=trusted)
        return Network(model.requires_grad_(False), job.train.precision, length, None)
    except UserError as error:
        raise UserError(f"objective.teacher: {str(error).removeprefix('model: ')}") from None


def _surveyed(job: Job[TrainTask], examples: Examples) -> NDArray[np.int64]:
    """The rows that are looked at before training: all, or from storage only those that the run reaches."""
    order, data = shuffled(len(examples), job.train.seed, 0), job.task.data
    budget = Budget(job.train, len(examples), data.tokens, data.max_length)
    return order[: budget.total] if isinstance(examples, RemoteExamples) else order


def _at_hand(examples: Examples, rows: Sequence[int], network: Network) -> Iterator[int]:
    return chain.from_iterable(read_ahead(examples, in_batches(rows, _ROWS_AT_ONCE), network.group))


def _warn_of_lopsided_thumbs(job: Job[TrainTask], network: Network, log: Log) -> None:
    examples, settings = job.task.data.examples("train"), job.task.objective
    sample = _at_hand(examples, _surveyed(job, examples)[:_ROWS_COUNTED].tolist(), network)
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
