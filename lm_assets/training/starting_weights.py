"""The weights that training started from. Only the trained ones are copied, since the rest never change."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from lm_assets.models.distributed.sharding import local


class StartingWeights:
    def __init__(self, model: Any) -> None:
        self._trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._swapped_out = [local(parameter).detach().clone() for parameter in self._trained]

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Within this context, the model has its starting weights."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    @torch.no_grad()
    def _swap(self) -> None:
        for parameter, other in zip(self._trained, self._swapped_out, strict=True):
            now = local(parameter).clone()
            local(parameter).copy_(other)
            other.copy_(now)
