"""The simulated card, and the record of what was done on it."""

import sys
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import torch

CUDA = torch.device("cuda", 0)
_HERE = Path(__file__).parent
_ROOT = f"{_HERE.parent.parent}/"


@dataclass(frozen=True)
class Card:
    name: str
    capability: tuple[int, int]
    memory_gb: float
    multiprocessors: int
    memory_clock_khz: int
    memory_bus_bits: int

    @property
    def from_ampere(self):
        """Whether it has bf16 and flash attention."""
        return self.capability >= (8, 0)


H100 = Card("simulated H100", (9, 0), 80, 132, 2_619_000, 5120)
T4 = Card("simulated T4", (7, 5), 16, 40, 5_001_000, 256)


class DeviceFault(Exception):
    """Something that CUDA would refuse."""


class Memory:
    """The bytes in use in one kind of memory."""

    def __init__(self, capacity=float("inf")):
        self.capacity, self.used, self.peak, self.failures = capacity, 0, 0, 0
        self.fraction = 1.0
        """The share that the process may take. As in CUDA, it does not show in what is reported as free."""

    def take(self, size):
        if size > 0 and self.used + size > self.fraction * self.capacity:
            self.failures += 1
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size:,} bytes (simulated).")
        self.used += size
        self.peak = max(self.peak, self.used)

    def reset_peak(self):
        self.peak = self.used


class Gpu:
    def __init__(self, card):
        self.card = card
        self.memory = Memory(int(card.memory_gb * 1e9))
        """A test may change its `capacity` at any time."""
        self.pinned = Memory()
        self.bytes_to_host = self.bytes_to_device = 0
        self.kernels = Counter()
        """How often each operation ran on the device. Views are not counted."""
        self.flash_calls = []
        """The lengths of the sequences of queries, and of keys, in each backward pass of flash attention."""
        self.waits = []
        """Each time that the host waited for the device: why, and at which line of the project."""
        self.faults = []
        self._waits_at_step = []

    def wait(self, reason):
        self.waits.append(f"{reason} at {_calling_line()}")

    def refuse(self, reason):
        self.faults.append(f"{reason} at {_calling_line()}")
        raise DeviceFault(self.faults[-1])

    def note_step(self):
        self._waits_at_step.append(len(self.waits))

    def waits_by_step(self):
        """The waits from each step of an optimizer to the next."""
        return [self.waits[start:end] for start, end in pairwise(self._waits_at_step)]


def _calling_line():
    frame = sys._getframe()
    while frame := frame.f_back:
        name = frame.f_code.co_filename
        simulating = name.startswith(str(_HERE)) and not name.startswith(f"{_HERE}/test_")
        if name.startswith(f"{_ROOT}lm_assets") and not simulating:
            return f"{name.removeprefix(_ROOT)}:{frame.f_lineno}"
    return "a library's thread"
