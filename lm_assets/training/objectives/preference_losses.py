"""The losses that compare answers, from each answer's summed log-probability."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.nn.functional import logsigmoid

from lm_assets.recipe import schema

# An answer that is certain has infinite odds.
_HIGHEST_MEAN = -1e-7


class Answers(NamedTuple):
    """Tensors with a row for each example, and columns for its chosen and its rejected answer."""

    policy: torch.Tensor
    reference: torch.Tensor
    lengths: torch.Tensor
    """Each answer's count of targets. It is zero for the side that an unpaired row lacks."""
    reference_point: float
    """KTO's estimate of the KL between the policy and the reference."""


Terms = tuple[torch.Tensor, torch.Tensor]
"""The losses to add up, and each answer's reward."""


def dpo(settings: schema.Objective, beta: float, answers: Answers) -> Terms:
    rewards = beta * (answers.policy - answers.reference)
    return -logsigmoid(_margin(rewards)), rewards


def ipo(settings: schema.Objective, beta: float, answers: Answers) -> Terms:
    ratios = answers.policy - answers.reference
    return (_margin(ratios / answers.lengths) - 1 / (2 * beta)).square(), beta * ratios


def simpo(settings: schema.Objective, beta: float, answers: Answers) -> Terms:
    rewards = beta * answers.policy / answers.lengths
    return -logsigmoid(_margin(rewards) - (settings.gamma or 0)), rewards


def orpo(settings: schema.Objective, beta: float, answers: Answers) -> Terms:
    """The odds-ratio term alone. The supervised term is a mean over tokens, and is added by the caller."""
    means = answers.policy / answers.lengths
    log_odds = means - (-means.clamp(max=_HIGHEST_MEAN).expm1()).log()
    return -beta * logsigmoid(_margin(log_odds)), beta * means


def kto(settings: schema.Objective, beta: float, answers: Answers) -> Terms:
    ratios = answers.policy - answers.reference
    good, bad = (beta * (ratios - answers.reference_point)).unbind(1)
    losses = [settings.desirable_weight * (-good).sigmoid(), settings.undesirable_weight * bad.sigmoid()]
    return torch.stack(losses, 1) * (answers.lengths > 0), beta * ratios


def _margin(values: torch.Tensor) -> torch.Tensor:
    return values[:, 0] - values[:, 1]


LOSSES: dict[str, Callable[[schema.Objective, float, Answers], Terms]] = {
    loss.__name__: loss for loss in (dpo, ipo, simpo, orpo, kto)
}
