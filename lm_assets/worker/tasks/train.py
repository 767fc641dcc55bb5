"""One training run, from its base or its last checkpoint to its result."""

import json
import math
from contextlib import closing
from dataclasses import asdict, replace
from typing import Any, cast

import torch

from lm_assets.data.dataset.order import Budget
from lm_assets.data.output.spec import OutputSpec
from lm_assets.inference.generating import generation_config
from lm_assets.inference.generator import Generator
from lm_assets.models.adapters.adapted import NewAdapter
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
from lm_assets.training.step import seed_all
from lm_assets.training.trackers import Trackers
from lm_assets.worker.job import Job, TrainTask
from lm_assets.worker.metrics import TrainingMetrics
from lm_assets.worker.tasks.adapting import Adaptation, continued_adapter, router_loss
from lm_assets.worker.tasks.calibrate import calibrated, check_constraint
from lm_assets.worker.tasks.objectives import create_objective
from lm_assets.worker.tasks.rate_choice import choose_rate
from lm_assets.worker.tasks.setup import machine, training_network


def run(job: Job[TrainTask], group: ProcessGroup, log: Log) -> TrainingMetrics | None:
    """Only the main process writes the result, and returns metrics."""
    training = _Training(job, group, log)
    with closing(training.objective):
        training.check_data()
        training.resume_or_validate_base()
        training.prepare_model()
        training.settle_learning_rate()
        training.train()
    return training.save_result()


class _Training:
    """The phases of a run, in order. Each sets the attributes that the later ones use."""

    def __init__(self, job: Job[TrainTask], group: ProcessGroup, log: Log) -> None:
        """Loads the data and the model, and makes the objective."""
        self.job, self.task, self.group, self.log = job, job.task, group, log
        data = job.task.data
        self.examples, self.held_out = data.examples("train"), data.examples("validation")
        self.budget = Budget(job.train, len(self.examples), data.tokens, data.max_length)
        self.tokenizer = tokenizer = job.load_tokenizer()
        beside = job.task.teacher or job.task.judge
        self.network = network = training_network(job, data, tokenizer, group, log, beside)
        self.generation = generation_config(network.model, tokenizer, data.conversations)
        if job.task.output:
            check_constraint(job.task.output.spec, tokenizer, self.generation.eos_token_id)
        new_adapter = job.adapter and not job.task.starting_adapter
        self.adaptation = Adaptation(job, network, tokenizer, log) if new_adapter else None
        network.router_loss = router_loss(network, job.model.router_loss, log)
        self.adapted: NewAdapter | None = None
        self.objective = create_objective(
            job, network, tokenizer, log, lambda: self.adapted or self.continued
        )

    def check_data(self) -> None:
        """Refuses what cannot work before anything costly runs."""
        job, network = self.job, self.network
        self.objective.check_data(network, self.budget, (self.examples, self.held_out), self.log)
        self.continued = continued_adapter(job, network, self.tokenizer, self.log)
        find = HeldOutPrompt.from_prompts if job.task.objective.samples else HeldOutPrompt.from_targets
        answers_here = job.task.data.conversations and (self.group.is_main or network.sharded)
        self.prompt = find(self.held_out) if answers_here and not job.task.agent else None

    def resume_or_validate_base(self) -> None:
        self.checkpoints = Checkpoints(self.task.run.path, self.task.run.url)
        saved = self.checkpoints.latest(self.log, self.group, self.network.sharded)
        self.state = state = RunState(**saved[0]) if saved else RunState(self.network.micro_batch_tokens)
        self.resumed_from, self.saved_tensors = state.step, saved[1] if saved else []
        self._keep_micro_batches()
        if saved:
            self.log(f"Resuming after step {state.step}.")
        elif baseline := self.task.baseline:
            state.base_val_loss, state.answer_before = baseline.loss, baseline.answer
            self.log(f"Validation before training: loss {baseline.loss:.4f}, known from an earlier run")
        elif len(self.held_out):
            state.base_val_loss, figures = self.objective.validate_within_memory(
                self.network, self.held_out, self.log
            )
            state.micro_batch_tokens = self.network.micro_batch_tokens
            state.validation_figures["0"] = figures
            self.log(f"Validation before training: loss {state.base_val_loss:.4f}{described(figures)}")
            state.answer_before = self._sample_answer()

    def prepare_model(self) -> None:
        network, train, adapter = self.network, self.job.train, self.job.adapter
        seed_all(train.seed)
        with network.vocabulary.gathered():
            self.adapted = self.adaptation.apply(self.budget.planned) if self.adaptation else None
        whitening = self.adaptation.preconditioners if self.adaptation else {}
        self.adapter_steps = AdapterSteps(network.model, adapter.lora_plus, whitening) if adapter else None

    def settle_learning_rate(self) -> None:
        self.settings, state = self.job.train, self.state
        if self.settings.learning_rate == "auto":
            state.chosen_rate = state.chosen_rate or choose_rate(
                self.job, self.budget, self.network, self.examples, self.adapter_steps
            )
            self.settings = replace(self.settings, learning_rate=state.chosen_rate)
            self.log(f"`auto` chose a learning rate of {state.chosen_rate:g}.")

    def train(self) -> None:
        job, task, budget = self.job, self.task, self.budget
        sections = {"model": job.model, "adapter": job.adapter, "objective": task.objective.without_secrets()}
        config = {name: part and asdict(part) for name, part in (sections | {"train": self.settings}).items()}
        trackers = Trackers(task.tracking, task.run.path, task.name, config, self.log, task.run.url)
        self.loop = loop = Loop(
            self.network,
            self.settings,
            budget,
            self.examples,
            self.held_out,
            Pruner(self.adapted) if self.adapted and self.adapted.adapter.type == "adalora" else None,
            self.state,
            self.checkpoints,
            trackers,
            self.log,
            self.objective,
            branching_step(budget, bool(job.adapter)),
            self.adapter_steps,
        )
        self.objective.begin(self.network)
        if self.saved_tensors:
            loop.restore(self.saved_tensors)
            self.saved_tensors = []  # Frees their memory.
        self.log(
            f"{budget.steps:,} steps ({budget.warmup:,} of warmup) of {job.train.batch_size} examples, "
            f"from {len(self.examples):,}; {loop.parameters.count:,} trainable parameters."
        )
        if self.group.is_main:
            trackers.start(self.state.step + 1)
        try:
            loop.run()
        finally:
            trackers.finish()

    def save_result(self) -> TrainingMetrics | None:
        job, state, model, output = self.job, self.state, self.network.model, self.job.output
        answer, spec = self._sample_answer(), self._calibrated_output()
        per_process = self.group.all_gather(sum(local(weight).numel() for weight in model.parameters()))
        if not job.adapter:
            with self.network.unpacked():
                trusted = job.model.trust_remote_code
                if self.network.sharded:
                    save_sharded(model, job.base, output if self.group.is_main else None, trusted)
                elif self.group.is_main:
                    save_checkpoint(model, job.base, output, trusted)
        if not self.group.is_main:
            return None
        adapter = self.adapted or self.continued
        ranks = adapter.save(output, self.task.base_name, self.task.base_revision) if adapter else None
        if self.adaptation and self.adaptation.rows:
            torch.save(self.adaptation.rows, output / "eva_svd.bin")
        save_tokenizer(self.tokenizer, job.tokenizer_folder, output)
        self.generation.to_json_file(output / "generation_config.json")
        if spec:
            spec.write(output)
        start = [(0, state.base_val_loss)] if state.validations else []
        losses = {"train": state.losses, "validation": start + state.validations, **state.curves}
        (output / "losses.json").write_text(json.dumps(losses))
        self.loop.save_row_losses(output)
        self.objective.save(output, state.step)
        optional = {
            "learning_rate": state.chosen_rate,
            "resumed_from_step": self.resumed_from,
            "ranks": ranks,
            "held_out": self.prompt and self.prompt.report(self.tokenizer, state.answer_before, answer),
            **(self.adaptation.token_metrics if self.adaptation else {}),
        }
        metrics = self._metrics(per_process) | {key: value for key, value in optional.items() if value}
        return cast(TrainingMetrics, metrics)

    def _metrics(self, parameters_per_process: list[int]) -> dict[str, Any]:
        state, balance, memory = self.state, self.network.router_loss, self.network.memory
        metrics = {
            "steps": state.step,
            "first_loss": state.losses[0],
            "train_loss": state.train_loss,
            "tokens": state.tokens,
            "computed_tokens": state.computed_tokens,
            "trained_tokens": state.trained_tokens,
            "tokens_per_second": state.timed_tokens / state.timed_seconds,
            "trainable_parameters": self.loop.parameters.count,
            "trackers": self.loop.trackers.links,
            "parameters_per_process": parameters_per_process,
            "micro_batch_tokens": state.micro_batch_tokens,
            "memory_savings": memory.strongest.describe(len(memory.blocks)),
            **machine(self.job, self.group),
        }
        for name, curve in state.curves.items():
            metrics[f"train_{name}"] = state.recent_mean([value for value in curve if value is not None])
        if state.validations and state.base_val_loss is not None:
            result = state.best if self.settings.ends_with_best else state.validations[-1]
            metrics["result_step"] = result[0]
            for prefix, (step, loss) in (("base_val", (0, state.base_val_loss)), ("val", result)):
                figures = self.objective.implied(loss) | state.validation_figures.get(str(step), {})
                metrics |= {f"{prefix}_{name}": value for name, value in ({"loss": loss} | figures).items()}
        if balance and balance.last is not None:
            metrics["router_loss"] = float(balance.last)
        return metrics

    def _keep_micro_batches(self) -> None:
        """Free memory varies a little from one start to the next, and a run must go on rounding as it did."""
        network, state, budget = self.network, self.state, self.network.memory.budget
        if budget and state.memory_limit and math.isclose(state.memory_limit, budget.limit, rel_tol=0.05):
            network.memory.budget = replace(budget, limit=state.memory_limit)
        elif budget:
            state.memory_limit = budget.limit
            state.micro_batch_tokens = min(state.micro_batch_tokens, budget.micro_batch_tokens)
        state.micro_batch_tokens = self.job.train.micro_batch_tokens or state.micro_batch_tokens
        network.micro_batch_tokens = state.micro_batch_tokens

    def _calibrated_output(self) -> OutputSpec | None:
        if not (self.task.output and (self.group.is_main or self.network.sharded)):
            return None
        generator = Generator(self.network, self.generation.eos_token_id)
        return calibrated(self.task.output, generator, self.tokenizer, self.log)

    def _sample_answer(self) -> str | None:
        stops = self.generation.eos_token_id
        return self.prompt.answer(self.network, self.tokenizer, stops) if self.prompt else None
