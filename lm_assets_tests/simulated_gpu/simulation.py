"""Puts the simulated GPU in place, and takes it away again."""

import sys
import threading
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils._python_dispatch import _pop_mode, _push_mode

from lm_assets.assets.model import fitting
from lm_assets.backends.local import LocalBackend
from lm_assets.models.hardware import precision
from lm_assets_tests.project import run_here
from lm_assets_tests.simulated_gpu.device import H100, DeviceFault, Gpu
from lm_assets_tests.simulated_gpu.flash import FlashAttention
from lm_assets_tests.simulated_gpu.rules import CudaRules
from lm_assets_tests.simulated_gpu.runtime import patch_autocast, patch_runtime
from lm_assets_tests.simulated_gpu.tensors import patch_tensors


@contextmanager
def simulated(card=H100, memory_gb=None):
    gpu = Gpu(replace(card, memory_gb=memory_gb or card.memory_gb))
    with ExitStack() as stack:
        patch, rules = stack.enter_context(pytest.MonkeyPatch.context()), CudaRules(gpu)
        stack.callback(_forget_the_hardware)
        _forget_the_hardware()
        _patch_project(patch)
        patch_tensors(patch, gpu)
        patch_runtime(patch, gpu)
        patch_autocast(patch)
        patch.setattr(torch, "compile", rules.compile)
        kernels, flash = (
            stack.enter_context(torch.library._scoped_library("aten", "IMPL")),
            FlashAttention(gpu),
        )
        kernels.impl("_flash_attention_forward", flash.forward, "CPU")
        kernels.impl("_flash_attention_backward", flash.backward, "CPU")
        kernels.impl("bmm.dtype_out", _widening_product, "CPU")
        stack.enter_context(register_optimizer_step_post_hook(lambda *_: gpu.note_step()))
        stack.enter_context(_in_every_thread(patch, rules))
        try:
            yield gpu
        finally:  # A probe may have caught a fault, and then failed for another reason, or not at all.
            if gpu.faults:
                raise DeviceFault("\n".join(dict.fromkeys(gpu.faults)))


def _widening_product(left, right, out_dtype, *, out):
    """Only CUDA multiplies 16-bit factors into fp32."""
    assert left.dtype == right.dtype and out.dtype == out_dtype == torch.float32
    return torch.bmm(left.float(), right.float(), out=out)


def _patch_project(patch):
    patch.setenv("CUDA_VISIBLE_DEVICES", "0")
    for module in (precision, fitting):
        patch.setattr(module, "may_have_gpu", lambda: True)
    patch.setattr(LocalBackend, "run", run_here)
    patch.setattr(LocalBackend, "warm_up", lambda backend, processes: None)


def _forget_the_hardware():
    """Empties the caches of functions that may have asked what the device is."""
    asking = "lm_assets.models.", "transformers.integrations.moe"
    modules = [module for name, module in list(sys.modules.items()) if name.startswith(asking)]
    for value in (value for module in modules for value in vars(module).values()):
        if type(value).__name__ == "_lru_cache_wrapper" and value.__module__.startswith(asking):
            value.cache_clear()


@contextmanager
def _in_every_thread(patch, rules):
    """A dispatch mode holds only in the thread that has entered it."""

    @contextmanager
    def under_rules():
        _push_mode(rules)
        try:
            yield
        finally:
            _pop_mode()

    def start(thread, real=threading.Thread.start):
        thread.run = under_rules()(thread.run)
        real(thread)

    patch.setattr(threading.Thread, "start", start)
    try:
        with under_rules():
            yield
    finally:
        rules.active = False  # For a thread that lives on.
