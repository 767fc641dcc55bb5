"""Stand-ins for `torch.cuda`, and for CUDA's autocast."""

import sys
from contextlib import nullcontext
from types import SimpleNamespace

import torch


def patch_runtime(patch, gpu):
    card, memory = gpu.card, gpu.memory

    def asked_by_project():
        """Libraries are told that there is no GPU, since they would remember it after the simulation."""
        return sys._getframe(2).f_globals["__name__"].startswith("lm_assets")

    class Queue(nullcontext):
        """A stream or an event. All work is done at once, so only the host's waits matter."""

        def __init__(self, *_, **__):
            super().__init__(self)

        def synchronize(self):
            gpu.wait("synchronize")

        def query(self):
            return True

        def record(self, *_):
            return self

        wait = wait_event = wait_stream = record_event = record

    def properties():
        return SimpleNamespace(
            name=card.name,
            major=card.capability[0],
            minor=card.capability[1],
            total_memory=memory.capacity,
            multi_processor_count=card.multiprocessors,
            memory_clock_rate=card.memory_clock_khz,
            memory_bus_width=card.memory_bus_bits,
        )

    def statistics():
        figures = {"current": memory.used, "peak": memory.peak}
        kinds = ("allocated", "reserved", "active", "requested")
        sizes = {f"{kind}_bytes.all.{name}": size for kind in kinds for name, size in figures.items()}
        return sizes | {"num_ooms": memory.failures}

    def set_fraction(fraction, device=None):
        memory.fraction = fraction

    whatever_the_arguments = {
        "current_device": lambda: 0,
        "get_device_name": lambda: card.name,
        "get_device_capability": lambda: card.capability,
        "get_device_properties": properties,
        "memory_allocated": lambda: memory.used,
        "memory_reserved": lambda: memory.used,
        "max_memory_allocated": lambda: memory.peak,
        "max_memory_reserved": lambda: memory.peak,
        "reset_peak_memory_stats": memory.reset_peak,
        "memory_stats": statistics,
        "mem_get_info": lambda: (memory.capacity - memory.used, memory.capacity),
        "empty_cache": lambda: None,
        "set_device": lambda: None,
        "is_current_stream_capturing": lambda: False,
        "synchronize": Queue().synchronize,
        "get_rng_state": torch.get_rng_state,  # Its random numbers are the CPU's.
        **dict.fromkeys(("device", "stream", "current_stream", "default_stream"), Queue),
    }
    for name, answer in whatever_the_arguments.items():
        patch.setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer())
    for name, function in {
        "is_available": lambda: asked_by_project(),
        "device_count": lambda: int(asked_by_project()),
        "is_bf16_supported": lambda including_emulation=True: including_emulation or card.from_ampere,
        "set_per_process_memory_fraction": set_fraction,
        "set_rng_state": lambda state, device=None: torch.set_rng_state(state),
        "Stream": Queue,
        "Event": Queue,
    }.items():
        patch.setattr(torch.cuda, name, function)


def patch_autocast(patch):
    def on_cpu(device_type):
        return "cpu" if device_type == "cuda" else device_type

    def start(self, device_type, *args, real=torch.autocast.__init__, **kwargs):
        real(self, on_cpu(device_type), *args, **kwargs)

    patch.setattr(torch.autocast, "__init__", start)
    for name in ("is_autocast_enabled", "get_autocast_dtype"):
        real = getattr(torch, name)
        patch.setattr(torch, name, lambda device_type="cuda", real=real: real(on_cpu(device_type)))
