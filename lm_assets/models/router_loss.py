"""The load-balancing loss of a mixture of experts, over a whole step.

It is as in transformers: the number of experts, times the sum over experts of the share of tokens sent to
each and its mean probability, with all layers pooled. The shares have no gradient. So once they are known for
the whole step, each micro-batch can add its exact part.
"""

from collections.abc import Sequence
from typing import Any

import torch

from lm_assets.models.kernels.gathering import gather


def routing_sums(
    router_logits: Sequence[torch.Tensor], real: torch.Tensor | slice, top_k: int
) -> torch.Tensor:
    """Returns two rows: how often each expert was chosen, and its summed probability."""
    sums = []
    for logits in router_logits:
        rows = logits.reshape(-1, logits.shape[-1])
        chances = (rows[real] if isinstance(real, slice) else gather(rows, real)).float().softmax(-1)
        chosen = torch.zeros_like(chances).scatter_(1, chances.topk(top_k).indices, 1.0)
        sums.append(torch.stack([chosen.sum(0), chances.sum(0)]))
    return torch.stack(sums).sum(0)


class RouterLoss:
    def __init__(self, weight: float, top_k: int) -> None:
        self.weight, self.top_k = weight, top_k
        self.sums: torch.Tensor | None = None
        """`routing_sums` of the whole step. None while the step is the one micro-batch that is running."""
        self.counted: object = None
        """The segments that `sums` was taken over."""
        self.scale = 1.0
        self.last: torch.Tensor | None = None
        """The latest step's loss, before `weight`."""

    @classmethod
    @torch.no_grad()
    def of(cls, model: Any, ids: torch.Tensor, weight: float) -> "RouterLoss | None":
        """None unless a probe shows that the model defines this loss."""
        config = model.config.get_text_config()
        top_k = getattr(config, "num_experts_per_tok", None) or getattr(model, "num_experts_per_tok", 0)
        output = model(input_ids=ids, output_router_logits=True, use_cache=False)
        if not (top_k and torch.is_tensor(reported := getattr(output, "aux_loss", None))):
            return None
        loss, sums = cls(weight, top_k), routing_sums(output.router_logits, slice(None), top_k)
        return loss if torch.isclose(loss.part(sums, sums), reported.float(), rtol=0.02) else None

    def part(self, batch_sums: torch.Tensor, step_sums: torch.Tensor) -> torch.Tensor:
        chosen = step_sums[0].detach()
        return len(chosen) * (chosen * batch_sums[1]).sum() / (chosen.sum() / self.top_k).square()

    def attach(self, hidden: torch.Tensor, router_logits: Any, real: torch.Tensor) -> torch.Tensor:
        """Returns `hidden`, such that a backward pass through it also adds this micro-batch's part."""
        batch_sums = routing_sums(router_logits, real, self.top_k)
        step_sums = batch_sums if self.sums is None else self.sums
        self.last = self.part(step_sums, step_sums).detach()
        return _WithLoss.apply(hidden, self.part(batch_sums, step_sums) * (self.weight * self.scale))


class _WithLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: torch.Tensor, loss: torch.Tensor) -> torch.Tensor:
        return hidden.view_as(hidden)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:  # type: ignore[override]
        return gradient, gradient.new_ones((), dtype=torch.float32)
