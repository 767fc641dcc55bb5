"""How far a student's next-token distributions are from a teacher's. Both heads run a chunk at a time."""

import math
from dataclasses import replace

import torch
from torch.nn.functional import pad

from lm_assets.data.dataset.index import Segment
from lm_assets.models.batching.batches import MicroBatch, lay_out
from lm_assets.models.kernels.attention import SHAPE_STEP
from lm_assets.models.losses.cross_entropy import at_targets, run_idle
from lm_assets.models.network import Network

_ROWS = {"cpu": 128, "cuda": 512}
_LEAST = -1e4  # A token that a model rules out would otherwise give 0 times infinity.


def divergences(student: torch.Tensor, teacher: torch.Tensor, beta: float) -> torch.Tensor:
    """From log-probabilities: KL(T‖P) at 0, KL(P‖T) at 1, and the generalised Jensen-Shannon between."""
    if beta in (0, 1):
        return _kl(student, teacher) if beta else _kl(teacher, student)
    mixture = torch.logaddexp(teacher + math.log(beta), student + math.log(1 - beta))
    return beta * _kl(teacher, mixture) + (1 - beta) * _kl(student, mixture)


def _kl(one: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    return (one.exp() * (one - other)).sum(1)


def chunked_divergence(
    student: Network,
    batch: MicroBatch,
    teacher: Network,
    segments: list[Segment],
    beta: float,
    temperature: float,
    scale: float | None,
) -> torch.Tensor:
    """The sum over the targets of `batch`, which holds `segments`. With a `scale`, it adds the gradient."""
    if not len(batch.labels):
        return run_idle(student, batch, backward=bool(scale)).total
    known = teacher.model.get_input_embeddings().num_embeddings
    with torch.no_grad():
        # A student may sample one of the unused rows that its vocabulary is padded with.
        readable = [replace(segment, ids=segment.ids.clip(max=known - 1)) for segment in segments]
        same = lay_out(readable, teacher.packed, teacher.device, tree=teacher.sharing)
        teacher_hidden, teacher_head = at_targets(teacher, same)
    chosen, head = at_targets(student, batch)
    total, gradients = student.accumulator(), []
    real = pad(torch.ones_like(batch.labels), (0, -len(batch.labels) % SHAPE_STEP))
    size = _ROWS.get(student.device.type, _ROWS["cpu"])
    chunks = (part.split(size) for part in (chosen.detach(), teacher_hidden, real))
    for rows, teacher_rows, counts in zip(*chunks, strict=True):
        with torch.no_grad():
            teacher_logits = teacher_head(teacher_rows)
        logits = head(rows.requires_grad_(bool(scale)))
        shared = min(logits.shape[1], teacher_logits.shape[1])
        predicted, target = (
            (either[:, :shared].float() / temperature).log_softmax(1).clamp(min=_LEAST)
            for either in (logits, teacher_logits)
        )
        loss = (divergences(predicted, target, beta) * counts).sum()
        total += loss.detach()
        if scale:
            (loss * scale).backward()
            gradients.append(rows.grad)
    if gradients and chosen.requires_grad:
        chosen.backward(torch.cat(gradients))  # type: ignore[arg-type]
    return total
