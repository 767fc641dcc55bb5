"""Several real worker processes, against one."""

import os
import signal
import threading
import time

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from lm_assets.backends.local import LocalBackend
from lm_assets.errors import UserError
from lm_assets_tests import tiny
from lm_assets_tests.backends.processes import workers_of
from lm_assets_tests.project import Project, losses, run_here

pytestmark = pytest.mark.slow

TRAIN = {"batch_size": 5, "steps": 6, "learning_rate": 1e-3, "checkpoint_every": 3, "keep_checkpoints": "all"}
TWO = {"processes": 2, "micro_batch_tokens": 70}


def alone(project, monkeypatch, **settings):
    with monkeypatch.context() as patched:
        patched.setattr(LocalBackend, "run", run_here)
        return project.recipe(**settings).build()


def assert_same(result, reference):
    assert result.fingerprint == reference.fingerprint
    assert losses(result)["train"] == pytest.approx(losses(reference)["train"], abs=1e-5)
    ours, theirs = (np.load(each.path / "row_losses.npy")["loss"] for each in (result, reference))
    assert ours == pytest.approx(theirs, rel=1e-3)
    for key in ("base_val_loss", "val_loss"):
        assert result.metrics[key] == pytest.approx(reference.metrics[key], abs=1e-5)
    assert result.metrics["held_out"] == reference.metrics["held_out"]


@pytest.mark.parametrize(
    ("adapter", "sharding"),
    [({}, "none"), ({}, "fsdp"), (None, "fsdp")],
    ids=["eva", "eva-fsdp", "full-fsdp"],
)
def test_two_ranks_train_as_one_does_and_one_resumes_their_run(
    project, tmp_path, monkeypatch, adapter, sharding
):
    one = alone(Project(tmp_path / "one", project.model), monkeypatch, adapter=adapter, train=TRAIN)
    two = project.recipe(adapter=adapter, train=TRAIN | TWO | {"sharding": sharding}).build()
    assert_same(two, one)
    assert (one.metrics["processes"], two.metrics["processes"]) == (1, 2)
    (whole,), base = one.metrics["parameters_per_process"], tiny.model("llama")
    sharded = base.num_parameters() - base.model.norm.weight.numel() if sharding == "fsdp" else 0
    assert two.metrics["parameters_per_process"] == [whole - sharded // 2] * 2
    if adapter is None:
        weights = {k: v for file in two.path.glob("*.safetensors") for k, v in load_file(file).items()}
        torch.testing.assert_close(weights, load_file(one.path / "model.safetensors"), atol=1e-4, rtol=0)
    else:
        assert project.manifest("svd_checkpoint")["metrics"]["processes"] == 2

    # As if it had stopped after step 3.
    first, last = sorted(project.path.glob(".lm_assets/runs/*/checkpoints/*"))
    assert (first / "weights.1-of-2.safetensors").exists() == (adapter is None)
    (last / "state.json").unlink()
    (two.path / "manifest.json").unlink()
    resumed = alone(project, monkeypatch, adapter=adapter, train=TRAIN)
    assert (resumed.metrics["resumed_from_step"], resumed.metrics["processes"]) == (3, 1)
    assert_same(resumed, one)


def test_two_ranks_resume_a_run_of_one_lose_a_rank_and_carry_on(project, tmp_path, monkeypatch):
    train = TRAIN | {"steps": 30}
    alone(project, monkeypatch, adapter=None, train=train)
    reference = Project(tmp_path / "reference", project.model)
    one = alone(reference, monkeypatch, adapter=None, train=train)
    (project.path / "outputs/default/trained_model/manifest.json").unlink()
    saved = sorted(project.path.glob(".lm_assets/runs/*/checkpoints/*"))
    for checkpoint in saved[1:]:
        (checkpoint / "state.json").unlink()

    def kill_a_rank():
        while not (saved[1] / "state.json").exists():
            time.sleep(0.01)
        workers.extend(workers_of())
        os.kill(workers[1].pid, signal.SIGKILL)

    workers = []
    threading.Thread(target=kill_a_rank, daemon=True).start()
    with pytest.raises(UserError, match="killed by signal 9"):
        project.recipe(adapter=None, train=train | TWO | {"sharding": "fsdp"}).build()
    assert [worker.is_running() for worker in workers] == [False, False]
    resumed = alone(project, monkeypatch, adapter=None, train=train)
    assert resumed.metrics["resumed_from_step"] >= 6
    assert_same(resumed, one)


def test_a_sharded_checkpoint_is_verified_exported_and_carried_on_from(project, tmp_path, monkeypatch):
    train, reference = TRAIN | {"schedule": "constant", "warmup": 0}, Project(tmp_path / "one", project.model)
    project.recipe(adapter=None, train=train | TWO | {"sharding": "fsdp"}).build()
    assert "is whole" in project.command("verify")
    for change, start in (({"stop_at_step": 3}, 3), ({"steps": 8}, 6)):
        result, one = (
            alone(own, monkeypatch, adapter=None, train=train | change) for own in (project, reference)
        )
        assert result.metrics["resumed_from_step"] == start
        assert_same(result, one)
        weights = (load_file(own.path / "model.safetensors") for own in (result, one))
        torch.testing.assert_close(*weights, atol=1e-4, rtol=0)


@pytest.mark.parametrize("adapter", [{}, None], ids=["preconditioned", "full"])
def test_two_sharded_ranks_choose_the_rate_that_one_does(project, tmp_path, monkeypatch, adapter):
    settings, train = {"adapter": adapter}, TRAIN | {"learning_rate": "auto", "steps": 3}
    one = alone(Project(tmp_path / "one", project.model), monkeypatch, train=train, **settings)
    two = project.recipe(train=train | TWO | {"sharding": "fsdp"}, **settings).build()
    assert two.metrics["learning_rate"] == one.metrics["learning_rate"]
    assert losses(two)["train"] == pytest.approx(losses(one)["train"], abs=1e-3)
