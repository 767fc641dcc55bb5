"""The one training loop."""

import math
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from lm_assets.data.dataset.index import Examples
from lm_assets.data.dataset.order import Budget
from lm_assets.data.dataset.remote_examples import read_ahead
from lm_assets.errors import Diverged, Stopped
from lm_assets.models.adapters.pruning import Pruner
from lm_assets.models.hardware.memory import out_of_memory
from lm_assets.models.network import Network
from lm_assets.progress import Log, Progress, TrainingStep
from lm_assets.recipe.schema import Train
from lm_assets.training import loss_scale, stopping
from lm_assets.training.checkpoint.checkpoints import Checkpoints
from lm_assets.training.checkpoint.row_losses import Visits
from lm_assets.training.checkpoint.run_state import RunState
from lm_assets.training.checkpoint.tensors import CheckpointTensors
from lm_assets.training.objectives.cross_entropy import CrossEntropy
from lm_assets.training.objectives.objective import Objective
from lm_assets.training.optim.adapter_steps import AdapterSteps
from lm_assets.training.optim.gradient_buckets import GradientBuckets
from lm_assets.training.optim.optimizers import create_optimizer, step_optimizer
from lm_assets.training.optim.parameters import TrainableParameters
from lm_assets.training.optim.schedule import learning_rate, validated_steps
from lm_assets.training.out_of_memory import use_less_memory
from lm_assets.training.step import Figures, Step, add_gradients
from lm_assets.training.trackers import Trackers

_UNTIMED_STEPS = 2


def described(figures: Figures) -> str:
    shown = {name: value for name, value in figures.items() if value or not name.startswith("ending/")}
    return "".join(f", {name.replace('_', ' ')} {value:.4g}" for name, value in shown.items())


@dataclass
class Loop:
    network: Network
    train: Train
    budget: Budget
    examples: Examples
    held_out: Examples
    pruner: Pruner | None
    state: RunState
    checkpoints: Checkpoints
    trackers: Trackers
    log: Log
    objective: Objective = field(default_factory=CrossEntropy)
    branching_step: int | None = None
    """The step that a longer run could carry on from. Its checkpoint is always saved and kept."""
    adapter_steps: AdapterSteps | None = None

    def __post_init__(self) -> None:
        network, state = self.network, self.state
        # Prefix trees round differently, so a resumed run uses them only if it did before.
        shares = network.sharing and (state.sharing or not state.step)
        network.sharing = state.sharing = shares and not (self.objective.dropout and network.uses_dropout())
        state.computed_tokens = state.computed_tokens or state.tokens  # A checkpoint may lack the count.
        self.group = network.group
        self.parameters = TrainableParameters(self.network.model, self.group)
        trainable = list(self.parameters.local.values())
        self.optimizer = create_optimizer(network.model, trainable, self.train, self.adapter_steps)
        self._tensors = CheckpointTensors(self.parameters, self.optimizer)
        self._buckets = GradientBuckets(network)
        self._writer = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None
        self._unsaved_losses: list[float] = []
        """The loss of each example since the last checkpoint. Only the main process keeps them."""
        if self.train.precision == "fp16" and not self.state.loss_scale:
            self.state.loss_scale = loss_scale.FIRST

    def run(self) -> None:
        state, train, steps = self.state, self.train, self.budget.steps
        resumed_at = state.step
        progress = Progress(
            lambda line: self.log(TrainingStep(line, state.step, steps)), "Training", steps, resumed_at
        )
        due = validated_steps(self.budget)
        checkpoint_every = self.budget.interval(train.checkpoint_every)
        if resumed_at in due:  # The run that saved it may have validated other steps.
            self._validate_if_missing()
        prefetched = self._prefetch()
        with stopping.deferred():
            while state.step < steps and not state.out_of_patience(train):
                step, started = state.step + 1, time.perf_counter()
                work = next(prefetched)
                values, stop = self._record(step, work, self._apply_until_finite(step, work))
                if step - resumed_at > _UNTIMED_STEPS or (step == steps and not state.timed_tokens):
                    state.timed_tokens += work.tokens
                    state.timed_seconds += time.perf_counter() - started
                speed = values["train/tokens_per_second"] = work.tokens / (time.perf_counter() - started)
                detail = f"step {step} of {steps}, loss {state.losses[-1]:.4f}, {speed:,.0f} tokens/s"
                detail += described(state.figures[-1]) if work.loss else ""
                progress.update(step, detail, force=step in (resumed_at + 1, steps))

                if len(self.held_out) and step in due:
                    values |= self._validate(step)
                if step % self.trackers.tracking.every == 0 or step in due or step == steps:
                    self.trackers.report(values, step)
                if stop or step == self.branching_step or step % checkpoint_every == 0:
                    self._save(step)
                if stop:
                    self._finish_writing()
                    raise Stopped(step)
            if state.step == steps:  # After the save, since a longer run would not validate here.
                self._validate_if_missing()
            self._finish_writing()
        if not state.timed_tokens:  # It stopped early, within the untimed steps.
            state.timed_tokens, state.timed_seconds = state.tokens, time.monotonic() - progress.started
        if state.step < steps:
            self.log(f"Stopped early at step {state.step}: the best validation was at step {state.best[0]}.")
        if train.ends_with_best:
            self.parameters.load(self.parameters.best)

    def prepare(self, step: int) -> Step:
        return self.objective.step(self.network, step, self.examples, self.budget.examples(step))

    def apply(self, step: int, work: Step) -> torch.Tensor:
        """Takes a step without waiting for the device.

        Returns its sums, any losses of its rows, the votes to stop, and its norm.
        """
        self.objective.start_training(self.network)
        sums = self._add_gradients(step, work).reshape(-1)
        self._buckets.finish()
        self.parameters.take_gradients()
        if self.state.loss_scale:
            self.parameters.divide_gradients(self.state.loss_scale)
        if self.pruner:
            self.pruner.add_penalty_gradient()
        by_row = [work.example_losses.by_row] if work.example_losses else []
        vote = sums.new_full((1,), stopping.asked.is_set())
        self.group.all_reduce([shared := torch.cat([sums, *by_row, vote])])
        outcome = torch.cat([shared, self.parameters.clip_grad_norm(self.train.max_grad_norm)[None]])
        step_optimizer(self.optimizer, self._rate(step), broken=~outcome.isfinite().all())
        if self.pruner and outcome.isfinite().all():
            self.pruner.prune(step)
        self.parameters.zero_grad()
        return outcome

    def _apply_until_finite(self, step: int, work: Step) -> list[float]:
        """Takes a step, and repeats it at a lower loss scale while it overflows, so no example is skipped."""
        while True:
            loss, *_, norm = outcome = self.apply(step, work).tolist()
            if math.isfinite(norm) or not (math.isfinite(loss) and loss_scale.lower(self.state)):
                return outcome

    def _prefetch(self) -> Iterator[Step]:
        """Each step is read and sent to the device while the one before it runs."""
        steps = range(self.state.step + 1, self.budget.steps + 1)
        indices = map(self.budget.examples, steps)
        batches = read_ahead(self.examples, indices, self.group, neighbours=self.objective.neighbours)
        fetched = (step for step, _ in enumerate(batches, steps.start))
        if not self.objective.prefetches:
            yield from map(self.prepare, fetched)
            return
        with ThreadPoolExecutor(1) as reader:
            ahead = reader.submit(self.prepare, next(fetched))
            for following in fetched:
                current, ahead = ahead.result(), reader.submit(self.prepare, following)
                yield current
            yield ahead.result()

    def _add_gradients(self, step: int, work: Step) -> torch.Tensor:
        network, scale = self.network, self.state.loss_scale or 1.0
        while True:
            work = work.within_budget(network)
            try:
                with self._buckets.attempt() as before_last:
                    seed = self.train.seed, step
                    return add_gradients(network, work, *seed, loss_scale=scale, before_last=before_last)
            except (RuntimeError, MemoryError) as error:
                divisible = max(
                    (batch.computed_tokens for batch in work.batches if batch.examples > 1), default=0
                )
                if not (
                    out_of_memory(error) and use_less_memory(network, divisible, f"step {step}", self.log)
                ):
                    raise
            self.state.micro_batch_tokens = network.micro_batch_tokens
            self.parameters.zero_grad()

    def _rate(self, step: int) -> float:
        peak = self.train.learning_rate
        assert isinstance(peak, int | float), "A worker settles the rate before it trains."
        return learning_rate(self.budget, step, peak)

    def _record(self, step: int, work: Step, outcome: list[float]) -> tuple[Figures, bool]:
        *sums, votes, norm = outcome
        loss = sums[0]
        if not math.isfinite(loss + norm):
            self._finish_writing()
            raise Diverged(
                f"Step {step} has a loss of {loss:.4g} and a gradient norm of {norm:.4g}, "
                "so it was not applied and training has stopped. "
                "Lower `train.learning_rate`, or set `train.precision: fp32`.",
                step,
            )
        self.state.losses.append(loss)
        if work.example_losses:
            sums, by_row = sums[: -len(work.rows)], sums[-len(work.rows) :]
            self._unsaved_losses += work.example_losses.by_example(by_row) if self.group.is_main else []
        self.state.tokens += work.tokens
        self.state.trained_tokens += work.targets
        self.state.computed_tokens += work.batches.computed_tokens
        values = {"train/loss": loss, "train/learning_rate": self._rate(step), "train/gradient_norm": norm}
        if work.loss:
            self.state.figures.append(figures := work.loss.figures(sums))
            values |= {f"train/{name}": value for name, value in figures.items()}
        if self.state.loss_scale:
            values["train/loss_scale"] = self.state.loss_scale
        loss_scale.count_step(self.state)
        return values, votes > 0

    def _validate_if_missing(self) -> None:
        """Validates the step that the run is at, unless that has been done."""
        if len(self.held_out) and (step := self.state.step) not in dict(self.state.validations):
            self.trackers.report(self._validate(step), step)

    def _validate(self, step: int) -> dict[str, float]:
        loss, figures = self.objective.validate_within_memory(self.network, self.held_out, self.log)
        if not math.isfinite(loss):
            message = f"The validation loss after step {step} is {loss}; lower `train.learning_rate`."
            raise Diverged(message, step)
        self.state.validation_figures[str(step)] = figures
        figures = figures | self.objective.implied(loss)
        self.log(f"Validation after step {step}: loss {loss:.4f}{described(figures)}")
        self.state.validations.append((step, loss))
        if self.train.keep_best and self.state.best[0] == step:
            self.parameters.mark_best()
        return {f"validation/{name}": value for name, value in ({"loss": loss} | figures).items()}

    def _save(self, step: int) -> None:
        sharded, wanted = bool(self.parameters.sharded), self.train.keep_checkpoints
        # At least two, so that damage to the newest costs only the steps between them.
        kept = wanted if isinstance(wanted, str) else max(wanted, 2)
        if not (sharded or self.group.is_main):
            return
        self._finish_writing()
        tensors = self._tensors.files(self.pruner.state_dict() if self.pruner else {})
        saved, visits = asdict(self.state), self._take_visits()

        def write() -> None:
            self.checkpoints.save(step, saved, tensors, self.group if sharded else None, visits)
            if self.group.is_main:
                self.checkpoints.keep(kept, step, self.branching_step)

        # A sharded save ends in an all-gather, and GaLore's state holds objects that steps change.
        if self.network.device.type == "cpu" or sharded or self.train.optimizer == "galore":
            return write()
        tensors = tree_map_only(torch.Tensor, lambda tensor: tensor.to("cpu", copy=True), tensors)
        self._writing = self._writer.submit(write)

    def _take_visits(self) -> Visits | None:
        losses, self._unsaved_losses = self._unsaved_losses, []
        visited = self.budget.total - self.budget.rows_after(self.state.step)
        return Visits(visited - len(losses), losses) if losses else None

    def save_row_losses(self, output: Path) -> None:
        self.checkpoints.row_losses.save(output, self.budget, self.state.step, self._take_visits())

    def _finish_writing(self) -> None:
        if self._writing:
            self._writing.result()

    def restore(self, parts: list[dict[str, Any]]) -> None:
        self._tensors.restore(parts)
        if self.pruner:
            self.pruner.load_state_dict(parts[0]["pruner"])
