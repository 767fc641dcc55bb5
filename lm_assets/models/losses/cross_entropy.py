"""The token loss, for training and for scoring. The head runs on target positions only, a chunk at a time."""

from collections.abc import Callable, Iterator
from itertools import repeat
from typing import NamedTuple

import torch
from torch.autograd.graph import get_gradient_edge
from torch.nn.functional import pad

from lm_assets.models.batching.batches import MicroBatch
from lm_assets.models.hardware.precision import sum_dtype
from lm_assets.models.kernels import elementwise
from lm_assets.models.kernels.attention import SHAPE_STEP
from lm_assets.models.network import Head, Network

# Rows through the head at once, and rows of its logits that a CPU holds in fp32 at once.
_ROWS, _STRIP = {"cpu": 256, "cuda": 2048}, 16
# Each chunk gives a trained head a whole gradient to add, so there it pays to have fewer.
_TRAINED_HEAD_ROWS = 1024

Share = float | torch.Tensor | None
"""A number that divides the gradient, a column with each target's weight in it, or None for no gradient."""


class TokenLosses(NamedTuple):
    total: torch.Tensor
    each: torch.Tensor
    """One for each target, in the batch's order."""


def chunked_loss(network: Network, batch: MicroBatch, step_targets: float | None = None) -> TokenLosses:
    """Given the whole step's count of targets, this also adds the micro-batch's share of the gradient."""
    if not len(batch.labels):
        return run_idle(network, batch, backward=bool(step_targets))
    chosen, head = at_targets(network, batch)
    losses, gradient = _sweep(network, head, chosen, batch.labels, step_targets or None)
    if gradient is not None and chosen.requires_grad:
        network.streams.backward(chosen, gradient)
    return losses


def weighted_loss(
    network: Network,
    batch: MicroBatch,
    sums_of: Callable[[torch.Tensor], torch.Tensor],
    scale: float | None,
    temperature: float = 1.0,
) -> torch.Tensor:
    """Any function of the targets' log-probabilities, which gives a vector that starts with a loss.

    With a `scale`, this also adds that many times the loss's gradient. A target's weight in the gradient is
    known only once all are scored. So a frozen head gives each target's own gradient in the same pass, to be
    weighted afterwards, and a trained head runs twice.
    """
    if not len(batch.labels):
        return sums_of(run_idle(network, batch, backward=bool(scale)).each).detach()
    chosen, plain = at_targets(network, batch)
    head: Head = plain if temperature == 1 else lambda hidden: plain(hidden) / temperature
    once = bool(scale) and not head(chosen[:SHAPE_STEP].detach()).requires_grad
    with torch.set_grad_enabled(once):
        losses, gradient = _sweep(network, head, chosen, batch.labels, 1.0 if once else None)
    log_probabilities = -losses.each.to(sum_dtype(network.device))
    sums = sums_of(log_probabilities.requires_grad_(bool(scale)))
    if scale:
        weights = torch.autograd.grad(sums[0] * -scale, log_probabilities)[0].float()[:, None]
        if gradient is None:
            _, gradient = _sweep(network, head, chosen, batch.labels, weights)
        else:
            gradient = (gradient * pad(weights, (0, 0, 0, len(chosen) - len(weights)))).to(chosen.dtype)
        if chosen.requires_grad:
            network.streams.backward(chosen, gradient)
    return sums.detach()


def run_idle(network: Network, batch: MicroBatch, backward: bool) -> TokenLosses:
    if network.sharded:  # The other processes need this one's part of each block.
        hidden, _ = network.decode(batch)
        if backward:
            hidden.backward(torch.zeros_like(hidden))
    total = torch.zeros((), dtype=sum_dtype(network.device), device=network.device)
    return TokenLosses(total, total.new_empty(0))


def at_targets(network: Network, batch: MicroBatch) -> tuple[torch.Tensor, Head]:
    hidden, head = network.decode(batch)
    return pad(batch.at_targets(hidden), (0, 0, 0, -len(batch.labels) % SHAPE_STEP)), head


def _sweep(
    network: Network, head: Head, chosen: torch.Tensor, labels: torch.Tensor, share: Share
) -> tuple[TokenLosses, torch.Tensor | None]:
    """With a share, this also adds the head's own gradient, and gives the one at `chosen`."""
    total = torch.zeros((), dtype=sum_dtype(network.device), device=network.device)
    chunk, gradients, each = _ROWS.get(network.device.type, _ROWS["cpu"]), [], []
    backward = share is not None
    if backward and any(p.requires_grad for p in network.model.get_output_embeddings().parameters()):
        chunk = max(chunk, _TRAINED_HEAD_ROWS)
    for rows, answers, own in zip(
        chosen.detach().split(chunk), labels.split(chunk), _split(share, chunk), strict=False
    ):
        logits = head(rows.requires_grad_(backward))
        # The edge is taken first, since autograd would go back through a changed view by way of a copy.
        edge = get_gradient_edge(logits) if backward else None
        loss, losses, errors = (_in_strips if logits.is_cpu else _at_once)(logits.detach(), answers, own)
        total += loss
        each.append(losses)
        if edge:
            torch.autograd.backward(edge, errors)
            gradients.append(rows.grad)
    return TokenLosses(total, torch.cat(each)), torch.cat(gradients) if backward else None  # type: ignore[arg-type]


def _split(share: Share, size: int) -> Iterator[Share]:
    return iter(share.split(size)) if isinstance(share, torch.Tensor) else repeat(share)


def _at_once(logits: torch.Tensor, labels: torch.Tensor, share: Share) -> tuple[torch.Tensor, ...]:
    """The summed loss, each row's, and its share of the gradient. Rows past the labels are filler."""
    answers = pad(labels, (0, len(logits) - len(labels)), value=-1)[:, None]
    if isinstance(share, torch.Tensor):
        factor = pad(share, (0, 0, 0, len(logits) - len(labels)))
    else:
        factor = torch.full((), 1 / (share or 1), device=logits.device)
    losses, errors = elementwise.cross_entropy(logits, answers, factor)
    return losses.sum(), losses[: len(labels), 0], errors


def _in_strips(logits: torch.Tensor, labels: torch.Tensor, share: Share) -> tuple[torch.Tensor, ...]:
    """The same, with each strip overwritten by its gradient while it is still in the cache."""
    total, each = torch.zeros((), dtype=torch.float64), []
    for strip, answers, own in zip(
        logits[: len(labels)].split(_STRIP),
        labels[:, None].split(_STRIP),
        _split(share, _STRIP),
        strict=False,
    ):
        scores = strip.log_softmax(1, dtype=torch.float32)
        each.append(-scores.gather(1, answers)[:, 0])
        total += each[-1].sum()
        if own is not None:
            # The gradient of cross-entropy: each probability, less one for the right answer.
            errors = scores.exp_().scatter_add_(1, answers, scores.new_full(answers.shape, -1.0))
            strip.copy_(errors.mul_(own) if isinstance(own, torch.Tensor) else errors.div_(own))
    logits[len(labels) :].zero_()
    return total, torch.cat(each), logits
