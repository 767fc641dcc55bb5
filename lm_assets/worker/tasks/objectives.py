"""Makes a training job's objective."""

from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from lm_assets.errors import UserError
from lm_assets.inference.generating import stop_tokens
from lm_assets.inference.generator import Generator
from lm_assets.models.families.configs import UnusableModel
from lm_assets.models.families.context import context_length
from lm_assets.models.hardware.precision import torch_dtype
from lm_assets.models.loading import load_model, read_config
from lm_assets.models.network import Network
from lm_assets.training.objectives.cross_entropy import CrossEntropy
from lm_assets.training.objectives.distillation import Distillation
from lm_assets.training.objectives.grpo import Grpo
from lm_assets.training.objectives.kto import Kto
from lm_assets.training.objectives.objective import Objective
from lm_assets.training.objectives.preference import Orpo, Preference
from lm_assets.training.objectives.reference import ReferenceScores
from lm_assets.training.rollouts.sample_log import SampleLog
from lm_assets.training.rollouts.sampler import Sampler
from lm_assets.worker.job import Job, TrainTask


def create_objective(job: Job[TrainTask], network: Network, tokenizer: Any) -> Objective:
    """The one place that goes by an objective's type. The network has no adapter yet."""
    task, settings = job.task, job.task.objective
    if settings.type == "sft":
        return CrossEntropy()
    if settings.compares:
        reference = ReferenceScores(task.reference) if task.reference else None
        return {"kto": Kto, "orpo": Orpo}.get(settings.type, Preference)(settings, reference)
    stops = stop_tokens(network.model, tokenizer, task.data.conversations)
    sampler = Sampler(Generator(network, stops), settings, job.train.seed)
    if task.teacher:
        return Distillation(sampler, _teacher(job, task.teacher, network, tokenizer))
    return Grpo(sampler, task.rewards, tokenizer, SampleLog(task.run.path, task.run.url))


def _teacher(job: Job[TrainTask], folder: Path, student: Network, tokenizer: Any) -> Network:
    trusted, length = job.model.trust_remote_code, student.max_length
    known = AutoTokenizer.from_pretrained(folder, trust_remote_code=trusted).get_vocab()
    differing = sorted((at, token) for token, at in tokenizer.get_vocab().items() if known.get(token) != at)
    if differing:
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
    except UnusableModel as error:
        raise UserError(f"objective.teacher: {error.args[0]}") from None
