"""Which device a model runs on, and what to say of a GPU that torch cannot use in full."""

import os
import re
import subprocess
from typing import NamedTuple

import torch

from lm_assets.errors import UserError
from lm_assets.models.hardware.precision import gpus_hidden, has_native_bf16

# PyTorch's builds, the newest first: the least driver, and the least and greatest compute capability.
_BUILDS = {"cu130": (580, 7.5, float("inf")), "cu126": (525, 5.0, 9.0)}


class _Card(NamedTuple):
    name: str
    capability: float
    driver: int


def default_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda")
    return torch.device("mps" if torch.backends.mps.is_available() and not gpus_hidden() else "cpu")


def gpu_count() -> int:
    """The CUDA GPUs that torch can use. Its own count includes those whose driver is too old for it."""
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def local_processes() -> int:
    """How many of the job's processes run on this machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def idle_gpus_notice(processes: int) -> str | None:
    """What to say where a run has this many processes on a machine with more GPUs."""
    if (gpus := gpu_count()) <= processes:
        return None
    return (
        f"This machine has {gpus} GPUs, and the run uses {processes}. "
        f"To use them all, set `train.processes: {gpus}`."
    )


def device_notice(device: torch.device, precision: str) -> str | None:
    """Why a job runs slower here than it could. Raises where it cannot run at all."""
    if device.type != "cuda":
        if gpus_hidden() or not (card := _nvidia_card()):
            return None
        built = f"is built for CUDA {torch.version.cuda}" if torch.version.cuda else "is built without CUDA"
        return (
            f"This machine has a {card.name} with driver {card.driver}, which torch {torch.__version__} "
            f"cannot use, so this runs on the CPU. That torch {built}. {_advice(card)}"
        )
    name, (major, minor) = torch.cuda.get_device_name(device), torch.cuda.get_device_capability(device)
    if not (torch.version.hip or _has_kernels(major * 10 + minor)):
        card = _nvidia_card() or _Card(name, major + minor / 10, max(b[0] for b in _BUILDS.values()))
        raise UserError(
            f"torch {torch.__version__} has no kernels for this machine's {name}. {_advice(card)} "
            "To run on the CPU, set CUDA_VISIBLE_DEVICES to nothing."
        )
    if precision == "bf16" and not has_native_bf16():
        return f"The {name} only emulates bf16, which is slow. Set `train.precision: fp16`."
    return None


def _has_kernels(capability: int) -> bool:
    """Whether torch can run on the card. A binary serves later cards of its generation, and PTX all later."""
    built = re.findall(r"(sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list()))
    return not built or any(
        int(target) <= capability and (kind == "compute" or int(target) // 10 == capability // 10)
        for kind, target in built
    )


def _advice(card: _Card) -> str:
    fitting = {
        name: driver for name, (driver, low, high) in _BUILDS.items() if low <= card.capability <= high
    }
    if not fitting:
        return "No current build of torch supports that card."
    build = next((name for name, driver in fitting.items() if driver <= card.driver), None)
    first = "Run" if build else f"Update the driver to {fitting[next(iter(fitting))]} or later, then run"
    return (
        f"{first} `pip install --force-reinstall torch=={torch.__version__.partition('+')[0]} "
        f"--index-url https://download.pytorch.org/whl/{build or next(iter(fitting))}`."
    )


def _nvidia_card() -> _Card | None:
    query = ["nvidia-smi", "--query-gpu=name,compute_cap,driver_version", "--format=csv,noheader"]
    try:
        output = subprocess.run(query, capture_output=True, text=True, timeout=10, check=True).stdout
        name, capability, driver = output.splitlines()[0].rsplit(", ", 2)
        return _Card(name, float(capability), int(driver.partition(".")[0]))
    except (OSError, ValueError, IndexError, subprocess.SubprocessError):
        return None
