"""One training run, from its base or its last checkpoint to its result."""

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, cast

import torch

from lm_assets.data.dataset.order import Budget
from lm_assets.inference.generating import generation_config
from lm_assets.models.adapters.pruning import Pruner
from lm_assets.models.distributed.process_group import ProcessGroup
from lm_assets.models.distributed.sharding import local
from lm_assets.models.export.checkpoint import save_checkpoint, save_sharded
from lm_assets.models.export.tokenizer_files import save_tokenizer
from lm_assets.progress import Log
from lm_assets.training.checkpoint.checkpoints import Checkpoints
from lm_assets.training.checkpoint.run_state import RunState
from lm_assets.training.held_out_prompt import HeldOutPrompt
from lm_assets.training.loop import Loop, described
from lm_assets.training.optim.adapter_steps import AdapterSteps
from lm_assets.training.optim.schedule import branching_step
from lm_assets.training.step import fitting_budget, seed_all
from lm_assets.training.trackers import Trackers
from lm_assets.worker.job import Job, TrainTask
from lm_assets.worker.metrics import TrainingMetrics
from lm_assets.worker.tasks.adapting import Adaptation, continued_adapter, router_loss
from lm_assets.worker.tasks.objectives import create_objective
from lm_assets.worker.tasks.rate_choice import choose_rate
from lm_assets.worker.tasks.setup import machine, training_network


def run(job: Job[TrainTask], group: ProcessGroup, log: Log) -> TrainingMetrics | None:
    """Only the main process writes the result, and gives metrics."""
    task, train, output = job.task, job.train, job.output
    examples, held_out = task.data.examples("train"), task.data.examples("validation")
    budget = Budget(train, len(examples), task.data.tokens, task.data.max_length)
    tokenizer = job.load_tokenizer()
    network = training_network(job, task.data, tokenizer, group, log)
    model = network.model
    generation = generation_config(model, tokenizer, task.data.conversations)
    adaptation = (
        Adaptation(job, network, tokenizer, log) if job.adapter and not task.starting_adapter else None
    )
    network.router_loss = router_loss(network, job.model.router_loss, log)
    objective = create_objective(job, network, tokenizer, log)
    continued = continued_adapter(job, network, tokenizer, log)
    finder = HeldOutPrompt.first if task.objective.samples else HeldOutPrompt.find
    prompt = finder(held_out) if task.data.conversations and (group.is_main or network.sharded) else None

    def answer() -> str | None:
        return prompt.answer(network, tokenizer, generation.eos_token_id) if prompt else None

    checkpoints = Checkpoints(task.run.path, task.run.url)
    saved = checkpoints.latest(log, group, network.sharded)
    state = RunState(**saved[0]) if saved else RunState(network.micro_batch_tokens)
    network.micro_batch_tokens = state.micro_batch_tokens = (
        train.micro_batch_tokens or state.micro_batch_tokens
    )
    resumed_from = state.step
    if saved:
        log(f"Resuming after step {state.step}.")
    elif task.baseline:
        state.base_val_loss, state.answer_before = task.baseline.loss, task.baseline.answer
        log(f"Validation before training: loss {state.base_val_loss:.4f}, known from an earlier run")
    elif len(held_out):
        state.base_val_loss, figures = objective.validate(network, held_out, log)
        state.validation_figures["0"] = figures
        log(f"Validation before training: loss {state.base_val_loss:.4f}{described(figures)}")
        state.answer_before = answer()

    seed_all(train.seed)
    with network.vocabulary.gathered():
        adapted = adaptation.apply(budget.planned) if adaptation else None
    if train.gradient_checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if group.device.type == "cuda" and not (saved or train.micro_batch_tokens):
        network.micro_batch_tokens = state.micro_batch_tokens = min(group.all_gather(fitting_budget(network)))
        log(f"Micro-batches hold up to {network.micro_batch_tokens:,} tokens.")
    pruner = Pruner(adapted) if adapted and adapted.adapter.type == "adalora" else None
    preconditioners = adaptation.preconditioners if adaptation else {}
    adapter_steps = AdapterSteps(model, job.adapter.lora_plus, preconditioners) if job.adapter else None
    if train.learning_rate == "auto":
        state.chosen_rate = state.chosen_rate or choose_rate(job, budget, network, examples, adapter_steps)
        train = replace(train, learning_rate=state.chosen_rate)
        log(f"`auto` chose a learning rate of {state.chosen_rate:g}.")
    settings = {
        "model": asdict(job.model),
        "adapter": job.adapter and asdict(job.adapter),
        "objective": asdict(task.objective),
        "train": asdict(train),
    }
    trackers = Trackers(task.tracking, task.run.path, task.name, settings, log, task.run.url)
    parts = (network, train, budget, examples, held_out, pruner, state, checkpoints, trackers, log)
    loop = Loop(*parts, objective, branching_step(budget, bool(job.adapter)), adapter_steps)
    objective.begin(network)
    if saved:
        loop.restore(saved[1])
        del saved
    log(
        f"{budget.steps:,} steps ({budget.warmup:,} of warmup) of {train.batch_size} examples, "
        f"from {len(examples):,}; {loop.parameters.count:,} trainable parameters."
    )
    if group.is_main:
        trackers.start(state.step + 1)
    try:
        loop.run()
    finally:
        trackers.finish()
    after = answer()
    held = group.all_gather(sum(local(parameter).numel() for parameter in model.parameters()))
    if not job.adapter:
        with network.ordinary():
            _save_weights(job, model, network.sharded, output if group.is_main else None)
    if not group.is_main:
        return None

    adapter = adapted or continued
    ranks = adapter.save(output, task.base_name, task.base_revision) if adapter else None
    if adaptation and adaptation.rows:
        torch.save(adaptation.rows, output / "eva_svd.bin")
    save_tokenizer(tokenizer, job.tokenizer_folder, output)
    generation.to_json_file(output / "generation_config.json")
    start = [(0, state.base_val_loss)] if state.validations else []
    losses = {"train": state.losses, "validation": start + state.validations, **state.curves}
    (output / "losses.json").write_text(json.dumps(losses))
    objective.save(output, state.step)

    metrics = _metrics(job, loop, held)
    if state.chosen_rate:
        metrics["learning_rate"] = state.chosen_rate
    if resumed_from:
        metrics["resumed_from_step"] = resumed_from
    if ranks:
        metrics["ranks"] = ranks
    if adaptation and adaptation.unlearned:
        metrics["unlearned_tokens"] = tokenizer.convert_ids_to_tokens(adaptation.unlearned)
    if adaptation and adaptation.tokens:
        metrics["trained_rows"] = tokenizer.convert_ids_to_tokens(adaptation.tokens)
    if network.router_loss and network.router_loss.last is not None:
        metrics["router_loss"] = float(network.router_loss.last)
    if prompt:
        metrics["held_out"] = {
            "prompt": tokenizer.decode(prompt.prompt, skip_special_tokens=True),
            "reference": prompt.reference_text(tokenizer),
            "before": state.answer_before,
            "after": after,
        }
    return metrics


def _metrics(job: Job[TrainTask], loop: Loop, parameters_per_process: list[int]) -> TrainingMetrics:
    state = loop.state
    metrics: TrainingMetrics = {
        "steps": state.step,
        "first_loss": state.losses[0],
        "train_loss": state.train_loss,
        "tokens": state.tokens,
        "computed_tokens": state.computed_tokens,
        "trained_tokens": state.trained_tokens,
        "tokens_per_second": state.timed_tokens / state.timed_seconds,
        "trainable_parameters": loop.parameters.count,
        "trackers": loop.trackers.links,
        "parameters_per_process": parameters_per_process,
        "micro_batch_tokens": state.micro_batch_tokens,
        **machine(job, loop.group),
    }
    figures = {
        f"train_{name}": state.recent_mean([value for value in curve if value is not None])
        for name, curve in state.curves.items()
    }
    if state.validations and state.base_val_loss is not None:
        metrics["result_step"], loss = state.best if job.train.ends_with_best else state.validations[-1]
        for prefix, step, own in (
            ("base_val", 0, state.base_val_loss),
            ("val", metrics["result_step"], loss),
        ):
            found = {"loss": own} | loop.objective.implied(own) | state.validation_figures.get(str(step), {})
            figures |= {f"{prefix}_{name}": value for name, value in found.items()}
    return cast(TrainingMetrics, {**metrics, **figures})


def _save_weights(job: Job[TrainTask], model: Any, sharded: bool, folder: Path | None) -> None:
    if sharded:
        save_sharded(model, job.base, folder, job.model.trust_remote_code)
    elif folder:
        save_checkpoint(model, job.base, folder, job.model.trust_remote_code)
