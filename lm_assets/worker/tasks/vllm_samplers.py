"""Makes a job's sampler for a vLLM server."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers import AutoConfig, GenerationConfig

from lm_assets.errors import UserError
from lm_assets.inference.generating import configured_stops
from lm_assets.inference.vllm.adapters import ServedAdapters
from lm_assets.inference.vllm.client import VllmClient
from lm_assets.inference.vllm.probes import Probes
from lm_assets.inference.vllm.sampler import VllmSampler
from lm_assets.inference.vllm.weights import StoredWeights, TrainedWeights
from lm_assets.models.adapters.adapted import NewAdapter
from lm_assets.models.adapters.continued import ContinuedAdapter
from lm_assets.models.network import Network
from lm_assets.progress import Log
from lm_assets.worker.job import Job, SamplingServer, TrainTask


def in_training(
    job: Job[TrainTask],
    server: SamplingServer,
    network: Network,
    tokenizer: Any,
    stops: list[int],
    current_adapter: Callable[[], NewAdapter | ContinuedAdapter | None],
    log: Log,
) -> VllmSampler:
    def save(folder: Path) -> bool:
        if not (adapter := current_adapter()):
            return False
        adapter.save(folder, job.task.base_name, job.task.base_revision)
        return True

    client = VllmClient(server.server, server.key, log)
    adapters = ServedAdapters(client, job.task.run.path / "sampler-training", job.base)
    weights = TrainedWeights(
        adapters, Probes(client, tokenizer), network, save, job.task.objective.temperature
    )
    return VllmSampler(client, stops, weights)


def of_stored_model(
    job: Job[Any], server: SamplingServer, tokenizer: Any, trained: Path | None, log: Log
) -> VllmSampler:
    if trained and not (trained / "adapter_config.json").exists():
        raise UserError(
            f"{server.key}: this model is fully trained, and a running server can be given only an adapter; "
            "remove the key."
        )
    stops = configured_stops(_generation_config(job, trained or job.base), tokenizer, conversations=True)
    client = VllmClient(server.server, server.key, log)
    adapters = ServedAdapters(client, job.task.run.path / "sampler", job.base)
    return VllmSampler(client, stops, StoredWeights(adapters, Probes(client, tokenizer), trained))


def _generation_config(job: Job[Any], folder: Path) -> Any:
    """The one that transformers would give the model in this folder."""
    if (folder / "generation_config.json").exists():
        return GenerationConfig.from_pretrained(folder)
    config = AutoConfig.from_pretrained(folder, trust_remote_code=job.model.trust_remote_code)
    return GenerationConfig.from_model_config(config)
