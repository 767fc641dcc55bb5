"""Helpers for the small trial runs that show whether a fast path suits a model."""

from collections.abc import Callable, Iterator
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
