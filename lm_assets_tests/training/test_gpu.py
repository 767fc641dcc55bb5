"""The loop on a GPU. Like the code that it tests, this needs neither Dagster nor pydantic."""

import threading

import pytest
import torch

from lm_assets.data.dataset.order import Budget
from lm_assets.models.adapters.adapted import NewAdapter
from lm_assets.models.adapters.target_layers import target_layers
from lm_assets.models.distributed.sharding import shard
from lm_assets.models.eva.allocation import read_spectra
from lm_assets.models.eva.svd_pass import run_pass
from lm_assets.models.network import Network
from lm_assets.recipe.schema import Adapter, Eva, Tracking, Train
from lm_assets.training.checkpoint.checkpoints import Checkpoints
from lm_assets.training.checkpoint.run_state import RunState
from lm_assets.training.loop import Loop
from lm_assets.training.trackers import Trackers
from lm_assets_tests import tiny
from lm_assets_tests.models.test_packed_forward import segments

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

EXAMPLES = [[segment] for segment in segments(*[(100 + 2 * n, 60) for n in range(64)])]
WIDE = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 8, "num_hidden_layers": 8}


def new_loop(
    folder, device="cuda", lora=True, log=print, config=None, examples=EXAMPLES, sharded=False, **settings
):
    precision = "bf16" if device == "cuda" else "fp32"
    model = tiny.model("llama", **config or {})
    if lora and device == "cuda":
        for parameter in model.parameters():
            parameter.data = parameter.data.bfloat16()
    train = Train(**{"steps": 6, "batch_size": 8, "learning_rate": 1e-3, "checkpoint_every": 4} | settings)
    if sharded:
        shard(model.requires_grad_(not lora), model.dtype, torch.device(device, 0))
    network = Network(model if sharded else model.to(device), precision, 256, train.micro_batch_tokens)
    if lora:
        torch.manual_seed(0)
        adapter = Adapter(init="default")
        NewAdapter(model, adapter, target_layers(model, adapter), None, [], 0)
    budget, state = Budget(train, len(examples), 1, 1), RunState(network.micro_batch_tokens)
    trackers = Trackers(Tracking(), folder, "", {}, log)
    return Loop(
        network,
        train,
        budget,
        examples,
        examples[:8],
        None,
        state,
        Checkpoints(folder),
        trackers,
        log,
    )


@pytest.fixture
def little_memory():
    torch.cuda.empty_cache()
    total = torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 1.2e9) / total)
    yield
    torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.parametrize("lora", [True, False], ids=["lora", "full"])
def test_cuda_run_follows_the_cpu_run(tmp_path, lora):
    on_gpu, on_cpu = (new_loop(tmp_path / device, device, lora) for device in ("cuda", "cpu"))
    on_gpu.run()
    on_cpu.run()
    assert on_gpu.state.losses == pytest.approx(on_cpu.state.losses, rel=2e-3)
    assert on_gpu.state.validations[0][1] == pytest.approx(on_cpu.state.validations[0][1], rel=2e-3)


@pytest.mark.parametrize("lora", [True, False], ids=["lora", "full"])
def test_cuda_step_never_waits_for_the_device(tmp_path, lora):
    loop = new_loop(tmp_path, lora=lora, micro_batch_tokens=500)
    loop.apply(1, loop.prepare(1))
    torch.cuda.set_sync_debug_mode("error")
    try:
        outcome = loop.apply(2, loop.prepare(2))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert 5 < outcome[0] < 8


def test_cuda_checkpoint_is_written_in_the_background_and_resumes(tmp_path, monkeypatch):
    real, writers = Checkpoints.save, []
    monkeypatch.setattr(
        Checkpoints, "save", lambda *a: writers.append(threading.current_thread()) or real(*a)
    )
    whole, resumed = new_loop(tmp_path), new_loop(tmp_path)
    whole.run()
    assert len(writers) == 1 and writers[0] is not threading.main_thread()
    state, parts = resumed.checkpoints.latest(print)
    resumed.state = RunState(**state)
    resumed.restore(parts)
    resumed.run()
    for name, weight in whole.parameters.local.items():
        assert (resumed.parameters.local[name] - weight).norm() < 0.02 * weight.norm()


@pytest.mark.parametrize("lora", [True, False], ids=["lora", "full"])
def test_cuda_runs_on_long_examples_agree_bit_for_bit(tmp_path, lora):
    """Past one block of keys, attention's backward pass adds in any order unless it is told not to."""
    long = [[segment] for segment in segments(*[(1000 + 50 * n, 900) for n in range(16)])]
    config = WIDE | {"num_hidden_layers": 2}
    one, two = (new_loop(tmp_path / name, lora=lora, config=config, examples=long) for name in "ab")
    one.run()
    two.run()
    torch.testing.assert_close(one.parameters.local, two.parameters.local, atol=0, rtol=0)


@pytest.mark.parametrize("lora", [True, False], ids=["lora", "full"])
def test_cuda_blocks_sharded_over_one_rank_train_as_whole_ones_do(tmp_path, monkeypatch, lora):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("nccl", f"file://{tmp_path}/rendezvous", rank=0, world_size=1)
    try:
        split = new_loop(tmp_path / "split", lora=lora, sharded=True)
        split.run()
    finally:
        torch.distributed.destroy_process_group()
    whole = new_loop(tmp_path / "whole", lora=lora)
    whole.run()
    assert split.network.sharded
    assert split.state.losses == pytest.approx(whole.state.losses, rel=1e-3)


def test_cuda_step_is_repeated_in_smaller_pieces_when_memory_runs_out(tmp_path, request):
    settings, lines = {"config": WIDE, "steps": 2, "batch_size": 64}, []
    roomy = new_loop(tmp_path / "roomy", **settings)
    roomy.run()
    cramped = new_loop(tmp_path / "cramped", log=lines.append, **settings)
    request.getfixturevalue("little_memory")
    cramped.run()
    assert any("Memory ran out" in line for line in lines)
    assert cramped.state.micro_batch_tokens < 4096
    assert cramped.state.losses == pytest.approx(roomy.state.losses, rel=2e-3)


def test_cuda_eva_finds_the_cpu_spectra(tmp_path):
    spectra = []
    for device in ("cuda", "cpu"):
        model = tiny.model("llama").to(device)
        network, eva = Network(model, "fp32", 256, None), Eva(tokens=4000, convergence=0.9999)
        run_pass(network, target_layers(model, Adapter()), EXAMPLES, eva, 8, tmp_path, print)
        spectra.append([value for entry in read_spectra(tmp_path) for value in entry["singular_values"]])
    assert spectra[0] == pytest.approx(spectra[1], rel=1e-3)
