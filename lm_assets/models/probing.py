"""Helpers for the small trial runs that show whether a fast path suits a model."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import torch

T = TypeVar("T")


@contextmanager
def in_mode(model: torch.nn.Module, training: bool) -> Iterator[None]:
    """Afterwards, each module is back in the mode that it had."""
    modes = {module: module.training for module in model.modules()}
    model.train(training)
    yield
    for module, mode in modes.items():
        module.training = mode


def unless_unsupported(probe: Callable[[], T]) -> T | None:
    """None if the probe fails. Each architecture fails differently at what it was not written for."""
    try:
        return probe()
    except torch.OutOfMemoryError:
        raise
    except Exception:
        return None


def with_gradients(output: torch.Tensor, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """The output, then each input's gradient under a fixed pattern of weights on the output.

    It draws no random numbers, and sets no `grad`. An input that the output does not use gets zeros.
    """
    weights = torch.arange(output.numel(), device=output.device).remainder(4099).square().sin()
    gradients = torch.autograd.grad(
        output, inputs, weights.view(output.shape).to(output), materialize_grads=True
    )
    return [output.detach(), *gradients]


def agree(fast: Sequence[torch.Tensor], plain: Sequence[torch.Tensor], tolerance: float) -> bool:
    """Whether each of a fast path's results is within this relative error of the plain path's.

    A plain result that is not finite proves nothing, and is the training loop's to report.
    """
    return all(
        ours.shape == exact.shape
        and ((ours.float() - exact).norm() <= tolerance * exact.float().norm() or not exact.isfinite().all())
        for ours, exact in zip(fast, plain, strict=True)
    )
