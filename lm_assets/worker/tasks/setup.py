"""Loads a job's model, and describes where it ran."""

from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from lm_assets.inference.generating import stop_tokens
from lm_assets.inference.generator import Generator
from lm_assets.inference.sampling import Answer, Request
from lm_assets.models import fallbacks
from lm_assets.models.distributed.process_group import ProcessGroup
from lm_assets.models.distributed.sharding import shard
from lm_assets.models.families.context import checked_length
from lm_assets.models.families.structure import freeze_towers
from lm_assets.models.hardware.expert_autocast import autocast_experts
from lm_assets.models.hardware.precision import torch_dtype
from lm_assets.models.loading import fit_vocabulary, load_model, load_result
from lm_assets.models.network import Network
from lm_assets.progress import Log
from lm_assets.worker.job import Job, TrainingSet
from lm_assets.worker.metrics import Machine


def training_network(
    job: Job[Any], data: TrainingSet, tokenizer: Any, group: ProcessGroup, log: Log
) -> Network:
    dtype = torch_dtype(job.train.precision if job.adapter else "fp32")
    sharded = job.train.sharding == "fsdp"
    stored: torch.dtype | str = "auto" if sharded else dtype
    device = torch.device("cpu") if sharded else group.device
    trusted, experts = job.model.trust_remote_code, job.model.quantize_experts
    model = load_model(job.base, stored, device, job.model.quantize, trusted, quantize_experts=experts)
    checked_length(data.max_length, model.config.to_dict())
    fit_vocabulary(model, tokenizer, job.tokenizer.add_tokens)
    freeze_towers(model.requires_grad_(not job.adapter) if sharded else model)
    if sharded:
        shard(model, dtype, group.device, torch_dtype(job.train.precision))
    elif dtype != torch_dtype(job.train.precision):
        autocast_experts(model, torch_dtype(job.train.precision))
    log(f"Running on {group.description} in {job.train.precision}.")
    return Network(model, job.train.precision, data.max_length, job.train.micro_batch_tokens, group)


def model_to_score(job: Job[Any], trained: Path | None, tokenizer: Any, group: ProcessGroup) -> Any:
    dtype = torch_dtype(job.train.precision)
    added = job.tokenizer.add_tokens
    return load_result(job.base, trained, job.model, tokenizer, added, dtype, group.device).eval()


def answer_all(
    model: Any, tokenizer: Any, requests: dict[str, Request], on_done: Callable[[str, Answer], None]
) -> None:
    """Has a loaded model reply to each prompt as in a conversation."""
    longest = max(len(request.prompt) + request.max_new_tokens for request in requests.values())
    stops = stop_tokens(model, tokenizer, conversations=True)
    Generator.of(model, stops, longest).answer_each(requests, on_done)


def machine(job: Job[Any], group: ProcessGroup) -> Machine:
    return {
        "device": group.description,
        "processes": group.world_size,
        "precision": job.train.precision,
        "peak_memory_gb": group.peak_memory_gb(),
        "libraries": {name: version(name) for name in ("torch", "transformers", "peft", "accelerate")},
        "fallbacks": fallbacks.reasons(),
    }
