"""Makes a training job's objective."""

from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from lm_assets.agents.players import Agent, Limits, Player, SingleTurn
from lm_assets.data.images.processor import ImageProcessor, ImageSetup
from lm_assets.data.records.record import ImageInfo
from lm_assets.errors import UserError
from lm_assets.models.families.configs import UnusableModel
from lm_assets.models.families.context import context_length
from lm_assets.models.hardware.precision import torch_dtype
from lm_assets.models.loading import load_model, read_config
from lm_assets.models.network import Network
from lm_assets.progress import Log
from lm_assets.training.objectives.cross_entropy import CrossEntropy
from lm_assets.training.objectives.distillation import Distillation
from lm_assets.training.objectives.grpo import Grpo
from lm_assets.training.objectives.kto import Kto
from lm_assets.training.objectives.objective import Objective
from lm_assets.training.objectives.preference import Orpo, Preference
from lm_assets.training.objectives.reference import ReferenceScores
from lm_assets.training.rollouts.collector import Collector
from lm_assets.training.rollouts.sample_log import SampleLog
from lm_assets.worker.job import Job, JobImages, Scoring, TrainingImages, TrainTask
from lm_assets.worker.tasks.playing import create_scorer, open_environment
from lm_assets.worker.tasks.samplers import CurrentAdapter, training_sampler
from lm_assets.worker.tasks.setup import give_images

_SIZES: list[ImageInfo] = [{"sha256": "", "width": 4 * side, "height": 3 * side} for side in (20, 160, 500)]


def create_objective(
    job: Job[TrainTask], network: Network, tokenizer: Any, log: Log, adapter: CurrentAdapter
) -> Objective:
    """The one place that goes by an objective's type. The network has no adapter yet."""
    task, settings = job.task, job.task.objective
    if settings.type == "sft":
        return CrossEntropy()
    if settings.compares:
        reference = ReferenceScores(task.reference) if task.reference else None
        return {"kto": Kto, "orpo": Orpo}.get(settings.type, Preference)(settings, reference)
    collector = _collector(job, network, tokenizer, log, adapter)
    if task.teacher:
        return Distillation(collector, _teacher(job, task.teacher, network, tokenizer))
    return Grpo(collector, SampleLog(task.run.path, task.run.url))


def _collector(
    job: Job[TrainTask], network: Network, tokenizer: Any, log: Log, adapter: CurrentAdapter
) -> Collector:
    task, settings = job.task, job.task.objective
    scoring = Scoring(settings, task.rewards, task.judge)
    scorer = create_scorer(job, scoring, task.run, network.group, log)
    sampler = training_sampler(job, network, tokenizer, log, adapter)
    limits = Limits(settings.max_new_tokens, task.data.max_length, settings.temperature)
    player: Player
    if task.agent:
        player = Agent(
            sampler, *open_environment(task.agent, scoring, tokenizer, task.data.images, log), limits
        )
    else:
        player = SingleTurn(sampler, tokenizer, limits)
    return Collector(player, scorer, network.group, job.train.seed)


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
    images = job.task.data.images and _teacher_images(job.task.data.images, folder, tokenizer)
    try:
        dtype = torch_dtype(job.train.precision)
        model = load_model(folder, dtype, student.device, trusted=trusted, with_towers=bool(images))
        teacher = Network(model.requires_grad_(False), job.train.precision, length, None)
        give_images(teacher, images, tokenizer)
    except UnusableModel as error:
        raise UserError(f"objective.teacher: {error.args[0]}") from None
    return teacher


def _teacher_images(images: TrainingImages, folder: Path, tokenizer: Any) -> JobImages:
    """The teacher reads the student's ids, so its own processor must give an image the same placeholders."""
    setup = ImageSetup.read(images.setup.key, folder).resized(images.resolution)
    ours, theirs = ImageProcessor(images.setup, tokenizer), ImageProcessor(setup, tokenizer)
    if setup.family != images.setup.family or any(ours.expansion(i) != theirs.expansion(i) for i in _SIZES):
        raise UserError(
            "objective.teacher: its processor gives an image other tokens than the student's does. Name a "
            "teacher with the student's processor, or have it write answers with a source's `answered_by`."
        )
    return JobImages(setup, images.pictures, [])
