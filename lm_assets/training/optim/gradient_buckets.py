"""Sums unsharded gradients over the processes, a bucket at a time, while the step's last backward pass runs.

torch's DistributedDataParallel, which accelerate wraps, needs one backward call for each forward call, and as
many of those in every process. Here the head has one for each chunk, and a process may have no micro-batch,
or repeat a step alone. So the buckets are fixed beforehand, and every process sends each once, in order.

That order makes the sums repeatable. A bucket that has a parameter with no gradient, such as an unused
expert, waits for the end of the pass, and so do those after it. accelerate's `reduce` would copy and wait.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as distributed

from lm_assets.models.batching.grouping import consecutive_groups
from lm_assets.models.distributed.sharding import is_sharded
from lm_assets.models.network import Network

BUCKET_BYTES = 25 << 20


class GradientBuckets:
    def __init__(self, network: Network) -> None:
        self._network, self._buckets = network, _buckets(network) if network.group.world_size > 1 else []
        self._numbers = {parameter: at for at, bucket in enumerate(self._buckets) for parameter in bucket}
        self._of_head = self._numbers.keys() - set(network.decoder.parameters())
        self._sent: list[tuple[Any, list[torch.Tensor]]] = []
        """Each sent bucket's all-reduce, and the gradients that it will give."""
        self._awaited: list[set[torch.Tensor]] = []
        """Each bucket's parameters whose gradient may yet grow. Empty before the last backward pass."""
        self._sent_before = 0

    @contextmanager
    def attempt(self) -> Iterator[Callable[[], None]]:
        """Wraps a step's micro-batches, and gives a function to call before the last of them.

        What an attempt has sent before it fails is complete, and stands for the next attempt too.
        """
        self._sent_before = len(self._sent)
        hooks = [parameter.register_post_accumulate_grad_hook(self._arrived) for parameter in self._numbers]
        try:
            yield self._before_last
        finally:
            self._network.before_backward, self._awaited = None, []
            for hook in hooks:
                hook.remove()

    def finish(self) -> None:
        """Sends what is left, and gives each parameter its sum."""
        while len(self._sent) < len(self._buckets):
            self._send()
        for bucket, (pending, gradients) in zip(self._buckets, self._sent, strict=True):
            pending.wait()
            for parameter, gradient in zip(bucket, gradients, strict=True):
                parameter.grad = gradient
        self._sent = []

    def _before_last(self) -> None:
        # Among FSDP's collectives, a bucket would come at another point in each process.
        if self._buckets and not self._network.sharded:
            self._network.before_backward = self._begin

    def _begin(self) -> None:
        self._awaited = [set(bucket) - self._of_head for bucket in self._buckets]
        self._send_ready()

    def _arrived(self, parameter: torch.Tensor) -> None:
        if (number := self._numbers[parameter]) < self._sent_before:
            parameter.grad = None
        elif number < len(self._sent):
            raise RuntimeError("a gradient grew after its bucket was sent")
        elif self._awaited:
            self._awaited[number].discard(parameter)
            self._send_ready()

    def _send_ready(self) -> None:
        while len(self._sent) < len(self._buckets) and not self._awaited[len(self._sent)]:
            self._send()

    @torch.no_grad()
    def _send(self) -> None:
        bucket = self._buckets[len(self._sent)]
        sizes, gradients = [parameter.numel() for parameter in bucket], []
        flat = bucket[0].new_zeros(sum(sizes))
        for parameter, part in zip(bucket, flat.split(sizes), strict=True):
            # The fused optimizer needs a gradient to be laid out as its parameter is.
            gradients.append(
                part.as_strided(parameter.shape, torch.empty_like(parameter, device="meta").stride())
            )
            if parameter.grad is not None:  # Else it had no part in this process's examples.
                gradients[-1].copy_(parameter.grad)
            parameter.grad = None
        self._sent.append((distributed.all_reduce(flat, async_op=True), gradients))


def _buckets(network: Network) -> list[list[torch.Tensor]]:
    """Groups the parameters from the head back to the embedding, roughly as their gradients arrive."""
    trained = [p for p in network.model.parameters() if p.requires_grad and not is_sharded(p)]
    return consecutive_groups({parameter: parameter.nbytes for parameter in reversed(trained)}, BUCKET_BYTES)
