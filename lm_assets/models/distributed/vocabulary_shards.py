"""Gathers a sharded embedding and head while they are in use.

FSDP2 would gather the head at each call and reduce it at each backward pass. It runs a chunk at a time, and
processes have different numbers of chunks, so they would wait for each other for ever.

So trained ones are gathered once for a step's micro-batches, with their gradients, and reduced once; their
optimizer state stays sharded. Of frozen ones, the embedding is whole while the blocks run forward, and the
head for the rest of each micro-batch. Both are whole while the model generates.
"""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from lm_assets.models.distributed.sharding import put, vocabulary_weights
from lm_assets.models.families.configs import is_multimodal

Gathered = dict[Any, torch.nn.Parameter]
"""Each sharded weight, with its gathered copy."""


class VocabularyShards:
    """Every process must make the same calls, except of `in_place`. Without sharding they do nothing."""

    def __init__(self, model: Any, sharded: bool) -> None:
        self._places = vocabulary_weights(model) if sharded else {}
        weights = list(self._places)
        # A model with towers embeds its input before it calls the decoder, so its head needs both.
        self._of_head = weights if sharded and is_multimodal(model.config.to_dict()) else weights[-1:]
        self._trained: Gathered = {}

    def gathered(self, head: bool = True) -> AbstractContextManager[None]:
        """Gathers the embedding and the head meanwhile. Their gradients count only within `training`."""
        return self.in_place(self._gather(list(self._places)[: None if head else 1]))

    def for_head(self) -> Gathered:
        return self._gather(self._of_head)

    @contextmanager
    def in_place(self, gathered: Gathered) -> Iterator[None]:
        absent = [weight for weight in gathered if not self._is_gathered(weight)]
        for weight in absent:
            put(gathered[weight], self._places[weight])
        try:
            yield
        finally:
            for weight in absent:
                put(weight, self._places[weight])

    @contextmanager
    def training(self) -> Iterator[None]:
        """A step's micro-batches share a copy of each trained weight. Its gradient is reduced at the end."""
        self._trained = self._gather(weight for weight in self._places if weight.requires_grad)
        try:
            yield
            for weight, full in self._trained.items():
                from torch.distributed.tensor import DTensor, Partial  # Only sharding needs it.

                gradient = torch.zeros_like(full) if full.grad is None else full.grad
                partial = DTensor.from_local(gradient, weight.device_mesh, [Partial()])
                weight.grad = partial.redistribute(placements=weight.placements)  # A reduce-scatter.
        finally:
            self._trained = {}

    def _is_gathered(self, weight: Any) -> bool:
        return getattr(*self._places[weight][0]) is not weight

    def _gather(self, weights: Iterable[Any]) -> Gathered:
        def full(weight: Any) -> torch.nn.Parameter:
            if self._is_gathered(weight):
                return getattr(*self._places[weight][0])
            if weight in self._trained:
                return self._trained[weight]
            return torch.nn.Parameter(weight.detach().full_tensor(), weight.requires_grad)

        return {weight: full(weight) for weight in weights}
