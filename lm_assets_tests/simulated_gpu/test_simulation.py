"""Faults are planted, and the simulated GPU must catch them. It must allow what CUDA allows."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import torch
from torch.nn.attention import varlen

from lm_assets.models.batching import batches
from lm_assets.models.network import Network
from lm_assets.training.optim.parameters import TrainableParameters
from lm_assets_tests import tiny
from lm_assets_tests.simulated_gpu import H100, T4, DeviceFault, simulated

pytestmark = pytest.mark.filterwarnings("ignore")

BRIEF = {
    "adapter": {"init": "default"},
    "data": {"validation": 0},
    "train": {"steps": 3, "precision": "auto"},
}


@pytest.mark.parametrize(
    "fault",
    [
        lambda x: x + torch.ones(4),
        lambda x: x * torch.tensor([1.0, 2, 3, 4]),
        lambda x: torch.ones(4).add_(x),
        lambda x: torch.ones(4)[x.long()],
        lambda x: torch.stack([x.sum(), torch.tensor(1.0)]),
        lambda x: x.cpu() @ x,
        lambda x: x.numpy(),
        lambda x: x.pin_memory(),
        lambda x: torch.rand(4, device="cuda", generator=torch.Generator()),
        lambda x: ThreadPoolExecutor(1).submit(lambda: x + torch.ones(4)).result(),
    ],
)
def test_what_cuda_refuses_is_reported_even_if_it_is_caught(fault):
    with pytest.raises(DeviceFault, match=r"at lm_assets_tests/simulated_gpu/test_simulation.py:\d+"):  # noqa: SIM117
        with simulated(), suppress(Exception):
            fault(torch.ones(4, device="cuda"))


@pytest.mark.parametrize(
    ("work", "waits"),
    [
        (lambda x: x * torch.tensor(2.0) + x.new_ones(4) + torch.zeros_like(x), 0),
        (lambda x: x + torch.ones(4).pin_memory().to("cuda", non_blocking=True), 0),
        (lambda x: torch.empty(4, pin_memory=True).copy_(x, non_blocking=True), 0),
        (lambda x: x.to("cpu", non_blocking=True), 0),
        (lambda x: x.to("cuda").to(x.device, torch.float16), 0),
        (lambda x: x.__setitem__(x > 0, 2.0), 0),
        (lambda x: x + torch.ones(4).to("cuda"), 1),
        (lambda x: x + x.new_tensor([1, 2, 3, 4]), 1),
        (lambda x: x.copy_(torch.ones(4)), 1),
        (lambda x: x.cpu().numpy(), 1),
        (lambda x: x.tolist(), 1),
        (lambda x: bool(x.any()), 1),
        (lambda x: x[x > 0], 1),
        (lambda x: x[[0, 2]], 1),
        (lambda x: torch.cuda.synchronize(), 1),
    ],
)
def test_what_cuda_allows_runs_and_its_waits_are_counted(work, waits):
    with simulated() as gpu:
        work(torch.ones(4, device="cuda"))
    assert len(gpu.waits) == waits, gpu.waits


def test_memory_is_counted_given_back_and_runs_out():
    with simulated(memory_gb=1e-5) as gpu:
        kept = torch.zeros(1024, device="cuda")
        view, moved = kept[:10], (kept + 1).to("cpu", non_blocking=True)
        assert (torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()) == (4096, 8192)
        assert torch.cuda.mem_get_info() == (10_000 - 4096, 10_000)
        assert (gpu.pinned.used, gpu.bytes_to_host) == (4096, 4096)
        with pytest.raises(torch.OutOfMemoryError):
            kept.repeat(2)
        del kept, view, moved
        assert gpu.memory.used == gpu.pinned.used == 0


def test_torch_is_itself_again_afterwards():
    before = dict(vars(torch.Tensor)), dict(vars(torch.cuda)), torch.zeros
    with simulated():
        made = torch.ones(4, device="cuda")
    assert (dict(vars(torch.Tensor)), dict(vars(torch.cuda)), torch.zeros) == before
    assert made.is_cpu and (made + torch.ones(4)).numpy().sum() == 8


def test_a_batch_that_is_left_on_the_host_stops_a_recipe(project, monkeypatch):
    monkeypatch.setattr(batches, "upload", lambda array, device: torch.from_numpy(array))
    with pytest.raises(DeviceFault, match=r"embedding mixes devices at lm_assets/"), simulated(T4):
        project.recipe(**BRIEF).build()


def test_an_extra_wait_in_a_step_is_counted(project, monkeypatch):
    def clip(*arguments, real=TrainableParameters.clip_grad_norm):
        norm = real(*arguments)
        assert norm > 0
        return norm

    monkeypatch.setattr(TrainableParameters, "clip_grad_norm", clip)
    with simulated() as gpu:
        project.recipe(**BRIEF).build()
    assert [len(waits) for waits in gpu.waits_by_step()] == [2, 2]


@pytest.mark.parametrize(
    ("place", "spoil", "needed"),
    [
        (3, lambda edges: edges.long(), "edges in int32"),
        (4, lambda edges: edges - 1, "edges that cover the keys"),
        (4, lambda edges: edges.cpu(), "mixes devices"),
        (5, lambda longest: longest - 1, "the longest lengths"),
        (1, lambda key: key.float(), "one number format"),
    ],
)
def test_a_wrong_argument_of_flash_attention_is_caught(monkeypatch, place, spoil, needed):
    def attend(*arguments, real=varlen.varlen_attn, **options):
        spoiled = (spoil(value) if at == place else value for at, value in enumerate(arguments))
        return real(*spoiled, **options | {"enable_gqa": True})

    monkeypatch.setattr(varlen, "varlen_attn", attend)
    with pytest.raises(DeviceFault, match=needed), simulated(H100):
        Network(tiny.model("llama").to("cuda"), "bf16", 256, None)
