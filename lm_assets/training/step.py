"""The gradient of one step, in micro-batches that fit the device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from lm_assets.data.dataset.index import Segment
from lm_assets.models.batching.batches import (
    MicroBatch,
    MicroBatches,
    Row,
    count_targets,
    idle_batch,
)
from lm_assets.models.losses.cross_entropy import chunked_loss
from lm_assets.models.network import Network
from lm_assets.models.router_loss import RouterLoss, routing_sums
from lm_assets.training.example_losses import ExampleLosses

Figures = dict[str, float]


class StepLoss:
    """An objective's loss on one step's rows. It must be a sum over micro-batches, however they are cut."""

    size = 1
    """The length of the vector that `sums` returns."""
    thread_safe = False
    """Whether two streams may call `sums` at once."""

    def sums(self, network: Network, batch: MicroBatch, scale: float | None) -> torch.Tensor:
        """The micro-batch's part of the step's loss, then of whatever `figures` needs.

        With a `scale`, this also adds that many times its part of the gradient.
        """
        raise NotImplementedError

    def figures(self, sums: list[float]) -> Figures:
        """What to report, from the sums over all micro-batches and processes."""
        return {}


@dataclass(frozen=True)
class Step:
    """One optimizer step's data. The counts cover all processes, and the micro-batches only this one."""

    segments: list[Segment]
    tokens: int
    targets: int
    budget: int
    batches: MicroBatches
    rows: Sequence[Row]
    loss: StepLoss | None
    """None for the mean cross-entropy, which takes one pass."""
    example_losses: ExampleLosses | None = None
    """Filled in as the gradient is taken, where the objective has a loss for each example."""

    @classmethod
    def of(
        cls,
        network: Network,
        rows: Sequence[Row],
        loss: StepLoss | None = None,
        example_losses: ExampleLosses | None = None,
    ) -> "Step":
        segments = [segment for row in rows for segment in ([row] if isinstance(row, Segment) else row)]
        tokens = sum(len(segment.ids) for segment in segments)
        budget = network.micro_batch_tokens
        batches = network.micro_batches(rows, budget, streams=not loss or loss.thread_safe)
        return cls(segments, tokens, count_targets(segments), budget, batches, rows, loss, example_losses)

    def within_budget(self, network: Network) -> "Step":
        if (budget := network.micro_batch_tokens) == self.budget:
            return self
        return replace(self, budget=budget, batches=network.micro_batches(self.rows, budget))


def seed_all(*parts: int) -> None:
    torch.manual_seed(int(np.random.SeedSequence(parts).generate_state(1)[0]))


def add_gradients(
    network: Network,
    step: Step,
    *seed: int,
    loss_scale: float = 1.0,
    before_last: Callable[[], None] = lambda: None,
) -> torch.Tensor:
    """Returns this process's part of the step's mean loss, without waiting for the device.

    The gradients are `loss_scale` times their true size. A step with a `StepLoss` gives all of its sums.
    """
    loss = network.accumulator(step.loss.size) if step.loss else network.accumulator()
    if router_loss := network.router_loss:
        router_loss.scale = loss_scale
        # A process that repeats the step alone must not wait for the others again.
        if router_loss.counted is not step.segments:
            alone = len(step.batches) == network.group.world_size == 1
            router_loss.sums = None if alone else _routing(network, router_loss, step, seed)
            router_loss.counted = None if alone else step.segments
    numbers = {id(batch): number for number, batch in enumerate(step.batches)}

    def sums(batch: MicroBatch) -> torch.Tensor:
        seed_all(*seed, network.group.process_rank, numbers[id(batch)])
        if batch is step.batches[-1]:
            before_last()
        if step.loss:
            return step.loss.sums(network, batch, loss_scale)
        losses = chunked_loss(network, batch, max(step.targets, 1) / loss_scale)
        if step.example_losses:
            step.example_losses.set_targets(batch, losses.each)
        return losses.total

    with network.vocabulary.training():
        loss = sum(network.streams.run(sums, step.batches), loss)
    return loss if step.loss else loss / max(step.targets, 1)


@torch.no_grad()
def _routing(network: Network, router_loss: RouterLoss, step: Step, seed: tuple[int, ...]) -> torch.Tensor:
    """A first pass over the step, to count the tokens that each expert is sent."""
    parts = []
    for number, batch in enumerate(step.batches or [idle_batch(network.packed, network.device)]):
        seed_all(*seed, network.group.process_rank, number)
        logits = network.run_decoder(batch, routing=True).router_logits
        parts.append(routing_sums(logits, batch.real, router_loss.top_k))
    network.group.all_reduce([sums := torch.stack(parts).sum(0)])
    return sums
