"""Sends an array to the device, without waiting for the work that is queued there.

The next step's batches are sent while the current step runs. So the host waits for the device once a step, or
twice with KTO, apart from the waits of sampling and of experts.
"""

import numpy as np
import torch
from numpy.typing import ArrayLike


def upload(array: ArrayLike, device: torch.device, dtype: torch.dtype | None = None) -> torch.Tensor:
    host = torch.as_tensor(np.asarray(array), dtype=dtype)
    # From pinned memory, the copy does not block the host.
    return host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else host.to(device)
