"""What a worker can be asked to do. Each task writes into the job's output folder and returns metrics."""

import json
from collections.abc import Callable
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from lm_assets.data.order import Budget
from lm_assets.models import eva_components
from lm_assets.models.adapters import Adapted
from lm_assets.models.context import checked_length
from lm_assets.models.eva_pass import run_pass
from lm_assets.models.eva_ranks import components_to_store
from lm_assets.models.export import save_merged
from lm_assets.models.generating import generation_config
from lm_assets.models.loading import fit_vocabulary, load_model, random_model
from lm_assets.models.network import Network
from lm_assets.models.sharding import local, save_gathered, shard
from lm_assets.models.targets import target_layers
from lm_assets.progress import Log
from lm_assets.training.checkpoints import Checkpoints
from lm_assets.training.harness import harness
from lm_assets.training.history import History
from lm_assets.training.job import Job
from lm_assets.training.loop import Loop
from lm_assets.training.loss import validation_loss
from lm_assets.training.predicting import predict
from lm_assets.training.pruning import Pruner
from lm_assets.training.ranks import Ranks
from lm_assets.training.sampling import HeldOutPrompt
from lm_assets.training.step import fitting_budget, seed_all
from lm_assets.training.trackers import Trackers

Metrics = dict[str, Any]


def initialise(job: Job, ranks: Ranks, log: Log) -> Metrics:
    tokenizer = job.load_tokenizer()
    model = random_model(
        job.folder("base"), job.model.config, tokenizer, job.train.seed, job.model.trust_remote_code
    )
    model.save_pretrained(job.output)
    return {"parameters": model.num_parameters()}


def merge(job: Job, ranks: Ranks, log: Log) -> Metrics:
    base, trained, added = job.folder("base"), job.folder("trained"), job.tokenizer.add_tokens
    return save_merged(base, trained, job.model, added, job.options["probe"], Path(job.output))


def decompose(job: Job, ranks: Ranks, log: Log) -> Metrics:
    assert job.adapter and job.data
    network = _network(job, job.load_tokenizer(), ranks, log)
    layers, count = target_layers(network.model, job.adapter), components_to_store(job.adapter)
    metrics = run_pass(
        network,
        layers,
        job.data.examples("train"),
        job.adapter.eva,
        count,
        Path(job.output),
        log,
        ranks.add_up,
    )
    return metrics | _machine(job, ranks)


def train(job: Job, ranks: Ranks, log: Log) -> Metrics:
    assert job.data
    examples, held_out = job.data.examples("train"), job.data.examples("validation")
    budget = Budget(job.train, len(examples), job.data.tokens, job.data.max_length)
    tokenizer = job.load_tokenizer()
    network = _network(job, tokenizer, ranks, log)
    model = network.model
    generation = generation_config(model, tokenizer, job.data.conversations)
    targets = target_layers(model, job.adapter) if job.adapter else {}
    rows = _eva_rows(job, model, targets)
    prompt = HeldOutPrompt.find(held_out) if ranks.leads or network.sharded else None

    checkpoints = Checkpoints(job.folder("run"), job.run_url)
    saved = checkpoints.latest(log)
    history = History(**saved[0]) if saved else History(network.micro_batch_tokens)
    network.micro_batch_tokens = history.micro_batch_tokens = (
        job.train.micro_batch_tokens or history.micro_batch_tokens
    )
    if saved:
        log(f"Resuming after step {history.step}.")
    elif job.baseline:
        history.base_val_loss, history.answer_before = job.baseline["loss"], job.baseline["answer"]
        log(f"Validation before training: loss {history.base_val_loss:.4f}, known from an earlier run")
    elif len(held_out):
        history.base_val_loss = validation_loss(network, held_out, ranks, log)
        log(f"Validation before training: loss {history.base_val_loss:.4f}")
        history.answer_before = prompt.answer(network, tokenizer, generation.eos_token_id) if prompt else None

    seed_all(job.train.seed)
    adapted = _adapt(job, model, tokenizer, targets, rows, budget.steps) if job.adapter else None
    if job.train.gradient_checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if ranks.device.type == "cuda" and not (saved or job.train.micro_batch_tokens):
        network.micro_batch_tokens = history.micro_batch_tokens = min(ranks.gather(fitting_budget(network)))
        log(f"Micro-batches hold up to {network.micro_batch_tokens:,} tokens.")
    pruner = Pruner(adapted) if adapted and adapted.adapter.type == "adalora" else None
    settings = {key: value for key, value in asdict(job).items() if key in ("model", "adapter", "train")}
    trackers = Trackers(job.tracking, job.folder("run"), job.name, settings, log)
    loop = Loop(
        network, job.train, budget, examples, held_out, pruner, history, checkpoints, trackers, ranks, log
    )
    resumed = {"resumed_from_step": history.step} if saved else {}
    if saved:
        loop.restore(saved[1])
        del saved
    trainable = sum(parameter.numel() for parameter in loop.weights.parameters.values())
    log(
        f"{budget.steps:,} steps ({budget.warmup:,} of warmup) of {job.train.batch_size} examples, "
        f"from {len(examples):,}; {trainable:,} trainable parameters."
    )
    if ranks.leads:
        trackers.start(history.step + 1)
    try:
        loop.run()
    finally:
        trackers.finish()
    output, after = (
        Path(job.output),
        prompt.answer(network, tokenizer, generation.eos_token_id) if prompt else None,
    )
    held = ranks.gather(sum(local(parameter).numel() for parameter in model.parameters()))
    if network.sharded and not adapted:
        with network.ordinary():
            save_gathered(model, output if ranks.leads else None)
    if not ranks.leads:
        return {}

    metrics = (
        history.metrics(job.train)
        | resumed
        | {
            "trainable_parameters": trainable,
            "trackers": trackers.links,
            "parameters_per_process": held,
            "micro_batch_tokens": history.micro_batch_tokens,
        }
    )
    if prompt:
        metrics["held_out"] = {
            "prompt": tokenizer.decode(prompt.prompt, skip_special_tokens=True),
            "reference": tokenizer.decode(prompt.reference, skip_special_tokens=True),
            "before": history.answer_before,
            "after": after,
        }
    if adapted:
        metrics["ranks"] = adapted.save(output, job.base_name, job.base_revision)
    elif not network.sharded:
        with network.ordinary():
            model.save_pretrained(output)
    if rows:
        torch.save(rows, output / "eva_svd.bin")
    tokenizer.save_pretrained(output)
    generation.to_json_file(output / "generation_config.json")
    start = [(0, history.base_val_loss)] if history.validations else []
    (output / "losses.json").write_text(
        json.dumps({"train": history.losses, "validation": start + history.validations})
    )
    return metrics | _machine(job, ranks)


def _network(job: Job, tokenizer: Any, ranks: Ranks, log: Log) -> Network:
    assert job.data
    frozen_in_bf16 = job.adapter and job.train.precision == "bf16"
    dtype = torch.bfloat16 if frozen_in_bf16 else torch.float32
    sharded = job.train.sharding == "fsdp"
    stored: torch.dtype | str = "auto" if sharded else dtype
    device = torch.device("cpu") if sharded else ranks.device
    model = load_model(job.folder("base"), stored, device, job.model.quantize, job.model.trust_remote_code)
    checked_length(job.data.max_length, model.config.to_dict())
    fit_vocabulary(model, tokenizer, job.tokenizer.add_tokens)
    if sharded:
        shard(model.requires_grad_(not job.adapter), dtype, ranks.device)
    network = Network(
        model, job.train.precision, job.data.max_length, job.train.micro_batch_tokens, ranks.rank, ranks.size
    )
    layout = (
        "packed batches" if network.packed else "padded batches, since this architecture cannot be packed"
    )
    log(f"Running on {ranks.description} in {job.train.precision}, with {layout}.")
    return network


def _eva_rows(job: Job, model: Any, targets: dict[str, Any]) -> eva_components.Rows | None:
    if "svd_file" in job.folders:
        return eva_components.from_file(job.folder("svd_file"), model, targets)
    return (
        eva_components.from_pass(job.folder("svd"), job.adapter)
        if job.adapter and "svd" in job.folders
        else None
    )


def _adapt(
    job: Job,
    model: Any,
    tokenizer: Any,
    targets: dict[str, Any],
    rows: eva_components.Rows | None,
    steps: int,
) -> Adapted:
    assert job.adapter
    new_tokens = tokenizer.convert_tokens_to_ids(list(dict.fromkeys(job.model.add_tokens)))
    adapted = Adapted(model, job.adapter, targets, rows, new_tokens, steps)
    if job.adapter.initialisation == "loftq":
        adapted.correct_quantization(
            load_model(
                job.folder("base"), model.dtype, torch.device("cpu"), trusted=job.model.trust_remote_code
            ).get_submodule
        )
    return adapted


def _machine(job: Job, ranks: Ranks) -> Metrics:
    return {
        "device": ranks.description,
        "processes": ranks.size,
        "precision": job.train.precision,
        "peak_memory_gb": ranks.peak_memory_gb(),
        "libraries": {name: version(name) for name in ("torch", "transformers", "peft", "accelerate")},
    }


TASKS: dict[str, Callable[[Job, Ranks, Log], Metrics]] = {
    task.__name__: task for task in (initialise, decompose, train, merge, predict, harness)
}
