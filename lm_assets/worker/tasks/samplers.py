"""Makes what writes a job's tokens."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from lm_assets.inference.generating import stop_tokens
from lm_assets.inference.generator import Generator
from lm_assets.inference.prefix_cache import PrefixCache
from lm_assets.inference.sampler import LocalSampler, Sampler
from lm_assets.models.adapters.adapted import NewAdapter
from lm_assets.models.adapters.continued import ContinuedAdapter
from lm_assets.models.distributed.process_group import ProcessGroup
from lm_assets.models.families.context import context_length
from lm_assets.models.loading import read_config
from lm_assets.models.network import Network
from lm_assets.progress import Log
from lm_assets.worker.job import Job, JobImages, SamplingServer, TrainTask
from lm_assets.worker.tasks.setup import give_images, model_to_score

CurrentAdapter = Callable[[], NewAdapter | ContinuedAdapter | None]
"""Gives the adapter in training, or None until it is on the model."""


def context_of(model: Path) -> int:
    return context_length(read_config(model)) or 1 << 20


def training_sampler(
    job: Job[TrainTask], network: Network, tokenizer: Any, log: Log, adapter: CurrentAdapter
) -> Sampler:
    """Samples from the model in training. The network has no adapter yet."""
    stops = stop_tokens(network.model, tokenizer, job.task.data.conversations)
    if server := SamplingServer.of(job.task.objective.sampler, "objective.sampler"):
        from lm_assets.worker.tasks import vllm_samplers

        return vllm_samplers.in_training(job, server, network, tokenizer, stops, adapter, log)
    return LocalSampler(Generator(network, stops, prefix_cache=PrefixCache() if job.task.agent else None))


def stored_model_sampler(
    job: Job[Any],
    group: ProcessGroup,
    tokenizer: Any,
    trained: Path | None,
    images: JobImages | None,
    server: SamplingServer | None,
    log: Log,
    longest: int,
    keep_prefixes: bool = False,
) -> Sampler:
    """Samples from the job's base, or from a result that was trained from it. `longest` bounds a sequence."""
    if server:
        from lm_assets.worker.tasks import vllm_samplers

        return vllm_samplers.of_stored_model(job, server, tokenizer, trained, log)
    model = model_to_score(job, trained, tokenizer, group, bool(images))
    stops = stop_tokens(model, tokenizer, conversations=True)
    generator = Generator.of(model, stops, longest, prefix_cache=PrefixCache() if keep_prefixes else None)
    give_images(generator.network, images, tokenizer)
    return LocalSampler(generator)
