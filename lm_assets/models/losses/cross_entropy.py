"""The token loss, for training and for scoring. The head runs on target positions only, a chunk at a time.

The head is not also split into blocks of the vocabulary, which saves only about 2% of a step on a CPU.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import repeat
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import get_gradient_edge
from torch.nn.functional import pad

from lm_assets.models.batching.batches import MicroBatch
from lm_assets.models.hardware.costs import head_rows
from lm_assets.models.hardware.precision import sum_dtype
from lm_assets.models.kernels import elementwise
from lm_assets.models.kernels.attention import SHAPE_STEP
from lm_assets.models.network import Head, Network

# Without a compiled kernel, this many rows of logits are held in fp32 at once.
_STRIP_ON_CPU, _STRIP = 16, 256

Weight = float | torch.Tensor | None
"""A number that divides the gradient, a column of each target's weight, or None for no gradient."""


class TokenLosses(NamedTuple):
    total: torch.Tensor
    each: torch.Tensor
    """One for each target, in the batch's order."""


def chunked_loss(network: Network, batch: MicroBatch, step_targets: float | None = None) -> TokenLosses:
    """The targets' cross-entropy. Given the step's count of targets, it also adds the gradient."""
    if not len(batch.labels):
        return run_idle(network, batch, backward=bool(step_targets))
    chosen, head = at_targets(network, batch)
    losses, gradient = _chunked_cross_entropy(network, head, chosen, batch.labels, step_targets or None)
    if gradient is not None and chosen.requires_grad:
        edge = get_gradient_edge(chosen)
        del chosen, head  # Each holds every token's last state, which the backward pass does not need.
        network.streams.backward(edge, gradient)
    return losses


def weighted_loss(
    network: Network,
    batch: MicroBatch,
    sums_of: Callable[[torch.Tensor], torch.Tensor],
    scale: float | None,
    temperature: float = 1.0,
) -> torch.Tensor:
    """Applies `sums_of` to the targets' log-probabilities. It must give a vector that starts with a loss.

    With a `scale`, this also adds that many times the loss's gradient. A target's weight in the gradient is
    known only once all are scored. So a frozen head gives each target's gradient in the same pass, to be
    weighted afterwards, and a trained head runs twice.
    """
    if not len(batch.labels):
        return sums_of(run_idle(network, batch, backward=bool(scale)).each).detach()
    chosen, head = at_targets(network, batch)
    head = head if temperature == 1 else partial(_tempered, head, temperature)
    once = bool(scale) and not head(chosen[:SHAPE_STEP].detach()).requires_grad
    with torch.set_grad_enabled(once):
        losses, gradient = _chunked_cross_entropy(network, head, chosen, batch.labels, 1.0 if once else None)
    log_probabilities = -losses.each.to(losses.total.dtype)
    sums = sums_of(log_probabilities.requires_grad_(bool(scale)))
    if scale:
        weights = torch.autograd.grad(sums[0] * -scale, log_probabilities)[0].float()[:, None]
        if gradient is None:
            _, gradient = _chunked_cross_entropy(network, head, chosen, batch.labels, weights)
        else:
            gradient = (gradient * pad(weights, (0, 0, 0, len(chosen) - len(weights)))).to(chosen.dtype)
        if chosen.requires_grad:
            edge = get_gradient_edge(chosen)
            del chosen, head
            network.streams.backward(edge, gradient)
    return sums.detach()


def _tempered(head: Head, temperature: float, hidden: torch.Tensor) -> torch.Tensor:
    return head(hidden) / temperature


def run_idle(network: Network, batch: MicroBatch, backward: bool) -> TokenLosses:
    if network.sharded:  # The other processes need this one's part of each block.
        hidden, _ = network.decode(batch)
        if backward:
            hidden.backward(torch.zeros_like(hidden))
    total = network.accumulator()
    return TokenLosses(total, total.new_empty(0))


def at_targets(network: Network, batch: MicroBatch) -> tuple[torch.Tensor, Head]:
    hidden, head = network.decode(batch)
    return pad(batch.at_targets(hidden), (0, 0, 0, -len(batch.labels) % SHAPE_STEP)), head


def _chunked_cross_entropy(
    network: Network, head: Head, chosen: torch.Tensor, labels: torch.Tensor, weight: Weight
) -> tuple[TokenLosses, torch.Tensor | None]:
    """With a `weight`, this also adds the head's gradient, and returns the gradient at `chosen`."""
    total = network.accumulator()
    backward, gradients, each = weight is not None, [], []
    trained = backward and any(p.requires_grad for p in network.model.get_output_embeddings().parameters())
    chunk = head_rows(
        network.device.type == "cuda", network.model.config.get_text_config().vocab_size, trained
    )
    for rows, answers, part in _in_chunks(chosen.detach(), labels, weight, chunk):
        logits = head(rows.requires_grad_(backward))
        # The edge is taken first, since autograd would go back through a changed view by way of a copy.
        edge = get_gradient_edge(logits) if backward else None
        score = _at_once if elementwise.compiles(logits) else _in_strips
        loss, losses, errors = score(logits.detach(), answers, part)
        total += loss
        each.append(losses)
        if edge:
            torch.autograd.backward(edge, errors)
            gradients.append(rows.grad)
        del logits, errors, edge  # Or they would be held while the next chunk's are made.
    return TokenLosses(total, torch.cat(each)), torch.cat(gradients) if backward else None  # type: ignore[arg-type]


def _in_chunks(rows: torch.Tensor, labels: torch.Tensor, weight: Weight, size: int) -> Iterator[Any]:
    weights = weight.split(size) if isinstance(weight, torch.Tensor) else repeat(weight)
    return zip(rows.split(size), labels.split(size), weights, strict=False)


def _at_once(logits: torch.Tensor, labels: torch.Tensor, weight: Weight) -> tuple[torch.Tensor, ...]:
    """The summed loss, each row's loss, and the logits' gradient. Rows past the labels are padding."""
    answers = pad(labels, (0, len(logits) - len(labels)), value=-1)[:, None]
    if isinstance(weight, torch.Tensor):
        factor = pad(weight, (0, 0, 0, len(logits) - len(labels)))
    else:
        factor = torch.full((), 1 / (weight or 1), device=logits.device)
    losses, errors = elementwise.cross_entropy(logits, answers, factor)
    return losses.sum(), losses[: len(labels), 0], errors


def _in_strips(logits: torch.Tensor, labels: torch.Tensor, weight: Weight) -> tuple[torch.Tensor, ...]:
    """As `_at_once`, but each strip of rows is overwritten by its gradient, so no wide copy is made."""
    total, each = logits.new_zeros((), dtype=sum_dtype(logits.device)), []
    size = _STRIP_ON_CPU if logits.is_cpu else _STRIP
    for strip, answers, part in _in_chunks(logits[: len(labels)], labels[:, None], weight, size):
        scores = strip.log_softmax(1, dtype=torch.float32)
        each.append(-scores.gather(1, answers)[:, 0])
        total += each[-1].sum()
        if part is not None:
            # The gradient of cross-entropy: each probability, less one for the right answer.
            errors = scores.exp_().scatter_add_(1, answers, scores.new_full(answers.shape, -1.0))
            strip.copy_(errors.mul_(part) if isinstance(part, torch.Tensor) else errors.div_(part))
    logits[len(labels) :].zero_()
    return total, torch.cat(each), logits
