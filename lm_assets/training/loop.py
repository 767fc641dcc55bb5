"""The one training loop."""

import math
import time
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch

from lm_assets.data.index import Examples, Segment
from lm_assets.data.order import Budget
from lm_assets.errors import UserError
from lm_assets.models.batches import count_targets
from lm_assets.models.network import Network
from lm_assets.progress import Log, Progress
from lm_assets.recipe.schema import Train
from lm_assets.training.checkpoints import Checkpoints
from lm_assets.training.history import History, perplexity
from lm_assets.training.loss import summed_loss, validation_loss
from lm_assets.training.optimizers import create_optimizer, learning_rate
from lm_assets.training.pruning import Pruner
from lm_assets.training.ranks import Ranks
from lm_assets.training.trackers import Trackers

_UNTIMED_STEPS = 2


def seed_all(*parts: int) -> None:
    torch.manual_seed(int(np.random.SeedSequence(parts).generate_state(1)[0]))


def add_gradients(
    network: Network, segments: list[Segment], ranks: Ranks, *seed: int
) -> tuple[float, int, int]:
    """This rank's part of a step. Returns the whole step's mean loss, tokens and targets."""
    tokens, targets = map(int, ranks.total(sum(len(s.ids) for s in segments), count_targets(segments)))
    loss = torch.zeros((), dtype=torch.float64)
    for number, batch in enumerate(network.micro_batches(segments)):
        seed_all(*seed, ranks.rank, number)
        loss = loss + summed_loss(network, batch, targets)
    return ranks.total(loss)[0] / max(targets, 1), tokens, targets


@dataclass
class Loop:
    network: Network
    train: Train
    budget: Budget
    examples: Examples
    held_out: Examples
    pruner: Pruner | None
    history: History
    checkpoints: Checkpoints
    trackers: Trackers
    ranks: Ranks
    log: Log

    def __post_init__(self) -> None:
        self.weights = {name: p for name, p in self.network.model.named_parameters() if p.requires_grad}
        self.optimizer = create_optimizer(self.network.model, self.train)
        self.best_weights: dict[str, torch.Tensor] = {}

    def run(self) -> None:
        history, train, steps = self.history, self.train, self.budget.steps
        resumed_at = history.step
        progress = Progress(self.log, "Training", steps, resumed_at)
        validate_every = self.budget.interval(train.validate_every or steps)
        while history.step < steps and not history.out_of_patience(train):
            step, started = history.step + 1, time.perf_counter()
            values, tokens = self._step(step)
            if step - resumed_at > _UNTIMED_STEPS or (step == steps and not history.timed_tokens):
                history.timed_tokens += tokens
                history.timed_seconds += time.perf_counter() - started
            speed = values["train/tokens_per_second"] = tokens / (time.perf_counter() - started)
            detail = f"step {step} of {steps}, loss {history.losses[-1]:.4f}, {speed:,.0f} tokens/s"
            progress.update(step, detail, force=step in (resumed_at + 1, steps))

            if len(self.held_out) and (step % validate_every == 0 or step == steps):
                values |= self._validate(step)
            if step % self.trackers.tracking.every == 0 or "validation/loss" in values:
                self.trackers.report(values, step)
            if step % self.budget.interval(train.checkpoint_every) == 0:
                self._save(step)
        if not history.timed_tokens:  # It stopped early, within the untimed steps.
            history.timed_tokens, history.timed_seconds = history.tokens, time.monotonic() - progress.started
        if history.step < steps:
            self.log(
                f"Stopped early at step {history.step}: the best validation was at step {history.best[0]}."
            )
        self._load_weights(self.best_weights)

    def _step(self, step: int) -> tuple[dict[str, float], int]:
        self.network.model.train()
        mine = self.budget.examples(step)[self.ranks.rank :: self.ranks.size]
        segments = [segment for index in mine for segment in self.examples[index]]
        loss, tokens, targets = add_gradients(self.network, segments, self.ranks, self.train.seed, step)
        parameters = list(self.weights.values())
        self.ranks.sum_gradients(parameters)
        if self.pruner:
            self.pruner.add_penalty_gradient()
        norm = float(
            torch.nn.utils.clip_grad_norm_(parameters, self.train.max_grad_norm or math.inf, foreach=True)
        )
        if not math.isfinite(loss + norm):
            raise UserError(
                f"Step {step} has a loss of {loss:.4g} and a gradient norm of {norm:.4g}, "
                "so it was not applied and training has stopped. "
                "Lower `train.learning_rate`, or set `train.precision: fp32`."
            )
        rate = learning_rate(self.train, step, self.budget.steps, self.budget.warmup)
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        self.optimizer.step()
        if self.pruner:
            self.pruner.prune(step)
        self.optimizer.zero_grad()
        self.history.losses.append(loss)
        self.history.tokens += tokens
        self.history.trained_tokens += targets
        return {"train/loss": loss, "train/learning_rate": rate, "train/gradient_norm": norm}, tokens

    def _validate(self, step: int) -> dict[str, float]:
        loss = validation_loss(self.network, self.held_out, self.ranks, self.log)
        if not math.isfinite(loss):
            raise UserError(f"The validation loss after step {step} is {loss}; lower `train.learning_rate`.")
        self.log(f"Validation after step {step}: loss {loss:.4f}, perplexity {perplexity(loss):.4g}")
        self.history.validations.append((step, loss))
        if self.train.keep_best and self.history.best[0] == step:
            self.best_weights = {name: p.detach().to("cpu", copy=True) for name, p in self.weights.items()}
        return {"validation/loss": loss, "validation/perplexity": perplexity(loss)}

    def _save(self, step: int) -> None:
        if not self.ranks.leads:
            return
        tensors = {
            "weights": {name: parameter.data for name, parameter in self.weights.items()},
            "best_weights": self.best_weights,
            "optimizer": self.optimizer.state_dict(),
            "pruner": self.pruner.state_dict() if self.pruner else {},
        }
        self.checkpoints.save(step, asdict(self.history), tensors)
        kept = self.train.keep_checkpoints
        # Two, so that damage to the newest costs only the steps between them.
        self.checkpoints.keep(kept if isinstance(kept, str) else max(kept, 2), up_to=step)

    def restore(self, tensors: dict[str, Any]) -> None:
        self._load_weights(tensors["weights"])
        self.best_weights = tensors["best_weights"]
        self.optimizer.load_state_dict(tensors["optimizer"])
        for state in self.optimizer.state.values():
            if getattr(projector := state.get("projector"), "ortho_matrix", None) is not None:
                projector.ortho_matrix = projector.ortho_matrix.to(self.network.device)  # GaLore's
        if self.pruner:
            self.pruner.load_state_dict(tensors["pruner"])

    def _load_weights(self, weights: dict[str, torch.Tensor]) -> None:
        for name, value in weights.items():
            self.weights[name].data.copy_(value)
