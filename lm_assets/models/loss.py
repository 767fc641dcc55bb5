"""The token loss, for training and for scoring. The head runs on target positions only, a chunk at a time."""

from typing import NamedTuple

import torch
from torch.autograd.graph import get_gradient_edge
from torch.nn.functional import pad

from lm_assets.models.batches import MicroBatch
from lm_assets.models.kernels import elementwise
from lm_assets.models.kernels.attention import SHAPE_STEP
from lm_assets.models.network import Network
from lm_assets.models.precision import sum_dtype

# Rows through the head at once, and rows of its logits that a CPU holds in fp32 at once.
_ROWS, _STRIP = {"cpu": 256, "cuda": 2048}, 16
# Each chunk gives a trained head a whole gradient to add, so there it pays to have fewer.
_TRAINED_HEAD_ROWS = 1024


class TokenLosses(NamedTuple):
    total: torch.Tensor
    each: torch.Tensor
    """One for each target, in the batch's order."""


def chunked_loss(network: Network, batch: MicroBatch, step_targets: float | None = None) -> TokenLosses:
    """Given the whole step's count of targets, this also adds the micro-batch's share of the gradient."""
    total = torch.zeros((), dtype=sum_dtype(network.device), device=network.device)
    if not len(batch.labels):
        if network.sharded:  # The other processes need this one's part of each block.
            hidden, _ = network.decode(batch)
            if step_targets:
                hidden.backward(torch.zeros_like(hidden))
        return TokenLosses(total, total.new_empty(0))
    hidden, head = network.decode(batch)
    chosen = pad(hidden[batch.predicting], (0, 0, 0, -len(batch.labels) % SHAPE_STEP))
    chunk, gradients, each = _ROWS.get(network.device.type, _ROWS["cpu"]), [], []
    if step_targets and any(p.requires_grad for p in network.model.get_output_embeddings().parameters()):
        chunk = max(chunk, _TRAINED_HEAD_ROWS)
    for rows, labels in zip(chosen.detach().split(chunk), batch.labels.split(chunk), strict=True):
        logits = head(rows.requires_grad_(step_targets is not None))
        # The edge is taken first, since autograd would go back through a changed view by way of a copy.
        edge = get_gradient_edge(logits) if step_targets else None
        loss, losses, errors = (_in_strips if logits.is_cpu else _at_once)(
            logits.detach(), labels, step_targets
        )
        total += loss
        each.append(losses)
        if edge:
            torch.autograd.backward(edge, errors)
            gradients.append(rows.grad)
    if gradients and chosen.requires_grad:
        chosen.backward(torch.cat(gradients))  # type: ignore[arg-type]
    return TokenLosses(total, torch.cat(each))


def _at_once(logits: torch.Tensor, labels: torch.Tensor, targets: float | None) -> tuple[torch.Tensor, ...]:
    """The summed loss, each row's, and the gradient over `targets`. Rows past the labels are filler."""
    answers = pad(labels, (0, len(logits) - len(labels)), value=-1)[:, None]
    share = torch.full((), 1 / (targets or 1), device=logits.device)
    losses, errors = elementwise.cross_entropy(logits, answers, share)
    return losses.sum(), losses[: len(labels), 0], errors


def _in_strips(logits: torch.Tensor, labels: torch.Tensor, targets: float | None) -> tuple[torch.Tensor, ...]:
    """The same, with each strip overwritten by its gradient while it is still in the cache."""
    total, each = torch.zeros((), dtype=torch.float64), []
    for strip, answers in zip(
        logits[: len(labels)].split(_STRIP), labels[:, None].split(_STRIP), strict=True
    ):
        scores = strip.log_softmax(1, dtype=torch.float32)
        each.append(-scores.gather(1, answers)[:, 0])
        total += each[-1].sum()
        if targets:
            # The gradient of cross-entropy: each probability, less one for the right answer.
            errors = scores.exp_().scatter_add_(1, answers, scores.new_full(answers.shape, -1.0))
            strip.copy_(errors.div_(targets))
    logits[len(labels) :].zero_()
    return total, torch.cat(each), logits
