"""What a run does when memory runs out in spite of its budget."""

from collections.abc import Callable
from typing import TypeVar

from lm_assets.models.hardware.memory import out_of_memory
from lm_assets.models.kernels.attention import SHAPE_STEP
from lm_assets.models.network import Network
from lm_assets.progress import Log

T = TypeVar("T")


class TooLarge(Exception):
    """Memory ran out with sharded weights. All processes must restart with this many tokens at once."""


def use_less_memory(network: Network, divisible: int, work: str, log: Log) -> bool:
    """Halves the micro-batches, or takes the next saving if one row was too much. False if nothing is left.

    `divisible` is the size of the largest micro-batch that has several rows, or 0.
    """
    smaller = min(divisible, network.micro_batch_tokens) // 2
    if network.sharded:
        if smaller:
            raise TooLarge(smaller)
        return False
    was_one_row = not smaller or network.memory.tokens >= network.micro_batch_tokens + SHAPE_STEP
    if was_one_row and network.memory.save_more():
        log(f"Memory ran out, so {work} is repeated with further savings.")
        return True
    if smaller:
        log(f"Memory ran out, so {work} is repeated in micro-batches of {smaller:,} tokens.")
        network.lower_budget(smaller)
    return bool(smaller)


def retrying(run: Callable[[], T], network: Network, work: str, log: Log) -> T:
    """Repeats a pass that changes nothing until it fits. One of several processes cannot, alone."""
    while True:
        try:
            return run()
        except (RuntimeError, MemoryError) as error:
            if not out_of_memory(error) or network.group.world_size > 1:
                raise
            tokens = network.memory.tokens
            if not use_less_memory(network, tokens * (tokens > SHAPE_STEP), work, log):
                raise
