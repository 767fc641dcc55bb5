"""A simulated CUDA device: the arithmetic is the CPU's, and the rules are CUDA's.

    with simulated(T4, memory_gb=0.01) as gpu:
        project.recipe(train={"precision": "auto"}).build()
    gpu.waits_by_step(), gpu.memory.peak, gpu.kernels.total()

Inside the block, the project finds a GPU and runs its jobs in this process. A tensor that is put on `cuda`
says that it is there, so code takes its GPU branches. What CUDA would refuse raises `DeviceFault`, and again
as the block ends if something caught it.

It has no real kernel, compiler or NCCL. Work never overlaps, memory never fragments, a kernel needs no
workspace, and autocast follows the CPU's list of operations.
"""

from lm_assets_tests.simulated_gpu.device import H100, T4, Card, DeviceFault, Gpu
from lm_assets_tests.simulated_gpu.simulation import simulated

__all__ = ["H100", "T4", "Card", "DeviceFault", "Gpu", "simulated"]
