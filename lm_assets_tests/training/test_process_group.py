"""What the processes of a run agree on, and what they take from accelerate."""

from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import torch.distributed as distributed

from lm_assets.models.hardware import devices
from lm_assets.recipe.schema import Objective
from lm_assets.training.optim.adapter_steps import AdapterSteps
from lm_assets.worker.tasks import rate_choice
from lm_assets_tests import tiny
from lm_assets_tests.training.forked import loop_of, together
from lm_assets_tests.training.test_reducing import UNEVEN


def test_cards_whose_driver_is_too_old_leave_the_processes_on_gloo_and_the_cpu(monkeypatch):
    """torch counts such cards through NVML, though it cannot open them."""
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    found = together(2, lambda group: (str(distributed.get_backend()), group.device.type))
    assert found == [("gloo", "cpu")] * 2


@pytest.mark.parametrize(("gpus", "processes"), [(4, 1), (4, 2), (2, 2), (1, 1)])
def test_gpus_that_a_run_leaves_idle_are_noticed_with_the_key(monkeypatch, gpus, processes):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    assert devices.idle_gpus_notice(processes) is None  # torch cannot use them.
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert (f"`train.processes: {gpus}`" in (devices.idle_gpus_notice(processes) or "")) == (gpus > processes)


def test_every_process_takes_the_first_ones_rate(tmp_path):
    def work(group):
        examples = [[segment] for segment in UNEVEN]
        loop = loop_of(tiny.model("llama"), group, tmp_path, examples, lora=True)
        job = SimpleNamespace(task=SimpleNamespace(objective=Objective()), train=loop.train)
        steps = AdapterSteps(loop.network.model, 1, {})
        with patch.object(rate_choice, "noise_tolerance", lambda *_: 0.023 * (1 + group.process_rank)):
            return rate_choice.choose_rate(job, loop.budget, loop.network, examples, steps)

    assert together(2, work) == [1e-3, 1e-3]


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_autocast_and_collectives_work_through_the_accelerator(precision, dtype):
    def work(group):
        with group.autocast(precision):
            product = torch.ones(2, 2) @ torch.ones(2, 2)
        group.all_reduce([total := torch.tensor([group.process_rank + 1.0])])
        names = group.all_gather("é" * 5 * group.process_rank)
        return group.accelerator.mixed_precision, product.dtype, total.item(), names

    assert together(2, work, precision) == [(precision, dtype, 3.0, ["", "ééééé"])] * 2
