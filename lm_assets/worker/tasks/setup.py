"""Loads a job's model, and describes where it ran."""

from contextlib import nullcontext
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from lm_assets.data.images.packs import Packs
from lm_assets.data.images.processor import ImageProcessor
from lm_assets.models import fallbacks
from lm_assets.models.distributed.process_group import ProcessGroup
from lm_assets.models.distributed.sharding import shard
from lm_assets.models.families.configs import quantization
from lm_assets.models.families.context import checked_length
from lm_assets.models.families.structure import freeze_towers
from lm_assets.models.frozen_vision import frozen_vision
from lm_assets.models.hardware.costs import Shape
from lm_assets.models.hardware.expert_autocast import autocast_experts
from lm_assets.models.hardware.memory import limit_bytes, spare_host_memory
from lm_assets.models.hardware.precision import torch_dtype
from lm_assets.models.loading import fit_vocabulary, load_model, load_result, read_config
from lm_assets.models.memory.budget import MemoryBudget
from lm_assets.models.memory.footprint import Footprint
from lm_assets.models.network import Network
from lm_assets.models.vision.inputs import Vision
from lm_assets.models.vision.tower import Tower
from lm_assets.models.vision_probe import check_vision
from lm_assets.progress import Log
from lm_assets.worker.job import Job, JobImages, TrainingImages, TrainingSet
from lm_assets.worker.metrics import Machine


def training_network(
    job: Job[Any],
    data: TrainingSet,
    tokenizer: Any,
    group: ProcessGroup,
    log: Log,
    teacher: Path | None = None,
) -> Network:
    budget = _memory_budget(job, group, teacher, data.images)
    if budget and group.device.type == "cpu" and not budget.is_ample(data.max_length):
        spare_host_memory()
    dtype = torch_dtype(job.train.precision if job.adapter else "fp32")
    sharded = job.train.sharding == "fsdp"
    stored: torch.dtype | str = "auto" if sharded else dtype
    device = torch.device("cpu") if sharded else group.device
    trusted, experts = job.model.trust_remote_code, job.model.quantize_experts
    model = load_model(job.base, stored, device, job.model.quantize, trusted, bool(data.images), experts)
    checked_length(data.max_length, model.config.to_dict())
    fit_vocabulary(model, tokenizer, job.tokenizer.add_tokens)
    freeze_towers(model.requires_grad_(not job.adapter) if sharded else model)
    if sharded:
        shard(model, dtype, group.device, torch_dtype(job.train.precision), towers=not data.images)
    elif dtype != torch_dtype(job.train.precision):
        autocast_experts(model, torch_dtype(job.train.precision))
    log(f"Running on {group.description} in {job.train.precision}.")
    tokens = job.train.micro_batch_tokens
    if budget and not (tokens or budget.allows_streams(data.max_length)):
        tokens = budget.micro_batch_tokens
        log(f"Micro-batches hold up to {tokens:,} tokens, within {budget.limit / 1e9:,.1f} GB.")
    network = Network(model, job.train.precision, data.max_length, tokens, group)
    network.memory.follow(budget, job.train.gradient_checkpointing, log)
    if data.images:
        network.vision = _vision(job, data.images, network, tokenizer)
    return network


def _vision(job: Job[Any], images: TrainingImages, network: Network, tokenizer: Any) -> Vision:
    tower = Tower(network.model, ImageProcessor(images.setup, tokenizer), torch_dtype(job.train.precision))
    vision = Vision(network.model, tower, Packs(images.pictures), Packs(images.features))
    # The probe gives both sides the same features, so a tower that this job never runs need not run in full.
    with nullcontext() if images.pictures else tower.first_block_only():
        check_vision(network, vision, tokenizer)
    if not job.adapter:
        tower.unfreeze(images.train)
    return vision


def _memory_budget(
    job: Job[Any], group: ProcessGroup, teacher: Path | None, images: TrainingImages | None
) -> MemoryBudget | None:
    """Every process gets the same. None for a model whose memory cannot be worked out from its config."""
    if not (shape := Shape.of(config := read_config(job.base))):
        return None
    quantized = "4bit" in (job.model.quantize, quantization(config))
    experts = job.model.quantize_experts
    taught_by = Shape.of(read_config(teacher)) if teacher else None
    on_gpu = group.device.type == "cuda"
    footprint = Footprint(shape, job.train, job.adapter, on_gpu, quantized, experts, taught_by)
    if images:
        footprint = footprint.with_tower(config, images.largest, images.train)
    return MemoryBudget(footprint, min(group.all_gather(limit_bytes(group.device))))


def model_to_score(
    job: Job[Any], trained: Path | None, tokenizer: Any, group: ProcessGroup, with_towers: bool = False
) -> Any:
    dtype = torch_dtype(job.train.precision)
    added = job.tokenizer.add_tokens
    return load_result(
        job.base, trained, job.model, tokenizer, added, dtype, group.device, with_towers
    ).eval()


def give_images(network: Network, images: JobImages | None, tokenizer: Any) -> None:
    """For a model that is not trained in this job."""
    if images:
        packs = Packs(images.pictures), Packs(images.features)
        network.vision = frozen_vision(network, ImageProcessor(images.setup, tokenizer), tokenizer, *packs)


def machine(job: Job[Any], group: ProcessGroup) -> Machine:
    return {
        "device": group.description,
        "processes": group.world_size,
        "precision": job.train.precision,
        "peak_memory_gb": group.peak_memory_gb(),
        "libraries": {name: version(name) for name in ("torch", "transformers", "peft", "accelerate")},
        "fallbacks": fallbacks.reasons(),
    }
