"""Helpers for the small trial runs that show whether a fast path suits a model."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import torch

T = TypeVar("T")

# Not a small number, which a caller may take for the inputs.
_WEIGHTS_SEED = 1000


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


def noise(shape: Sequence[int], seed: int) -> torch.Tensor:
    """Normal noise on the CPU. It is the same each time, and takes nothing from the run's random numbers."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def with_gradients(output: torch.Tensor, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """The output, then each input's gradient under fixed weights on the output.

    It sets no `grad`. An input that the output does not use gets zeros.
    """
    weights = noise(output.shape, _WEIGHTS_SEED).to(output)
    return [output.detach(), *torch.autograd.grad(output, inputs, weights, materialize_grads=True)]


def agree(fast: Sequence[torch.Tensor], plain: Sequence[torch.Tensor], tolerance: float) -> bool:
    """Whether each of a fast path's results is within this relative error of the plain path's.

    A plain result that is not finite proves nothing, and is the training loop's to report.
    """
    return all(
        ours.shape == exact.shape
        and ((ours.float() - exact).norm() <= tolerance * exact.float().norm() or not exact.isfinite().all())
        for ours, exact in zip(fast, plain, strict=True)
    )
