"""Each way that a run can be stopped."""

import errno
import json
import re
import resource
import signal

import dagster as dg
import psutil
import pytest
import torch

from lm_assets.backends.local import LocalBackend
from lm_assets.errors import UserError
from lm_assets.training import step
from lm_assets.training.checkpoint import checkpoints as checkpointing
from lm_assets.training.checkpoint.checkpoints import Checkpoints
from lm_assets_tests.backends.processes import workers_of
from lm_assets_tests.defs.ui import eventually
from lm_assets_tests.faults import gone
from lm_assets_tests.project import BIN, Project, losses, run_here
from lm_assets_tests.training.test_loop import PLAIN, checkpoints, stop_at


def started(project, **train):
    """The command, once it is training."""
    project.recipe(adapter=PLAIN, train={"steps": 100_000} | train).build(asset="training_set")
    log = project.path / "log"
    with log.open("w") as file:
        arguments = ["asset", "materialize", "--select", "lora_adapter"]
        command = psutil.Popen([BIN / "dagster", *arguments], cwd=project.path, stdout=file, stderr=file)
    eventually(lambda: "Training:" in log.read_text() or command.poll() is not None, pause=0.1)
    return command, workers_of(command), log


def saved_step(project):
    return len(Checkpoints(checkpoints(project)[0].parent.parent).latest(print)[0]["losses"])


@pytest.mark.slow
def test_sigterm_saves_a_checkpoint_first(project):
    command, workers, log = started(project, checkpoint_every=90_000)
    command.terminate()
    assert command.wait(90) != 0
    assert f"Stopped after saving step {saved_step(project)}." in log.read_text()
    assert not re.search(r'File ".*\.py", line \d+', log.read_text())
    assert [gone(worker) for worker in workers] == [True]


@pytest.mark.slow
def test_cancel_ends_a_rank_that_obeys_no_signal(project, monkeypatch):
    monkeypatch.setenv("LM_ASSETS_GRACE_SECONDS", "2")
    command, workers, _ = started(project, processes=2, checkpoint_every=2)
    eventually(lambda: any(path.name.startswith("step") for path in checkpoints(project)), pause=0.1)
    workers[1].suspend()
    command.send_signal(signal.SIGINT)  # As Ctrl-C does, and the UI's cancel.
    assert command.wait(60) != 0
    assert [gone(worker) for worker in workers] == [True, True]
    assert not list(project.path.glob(".lm_assets/results/lora_adapter/*"))
    assert saved_step(project) >= 2
    monkeypatch.chdir(project.path)
    with dg.DagsterInstance.from_config(str(project.path)) as instance:
        assert [run.is_finished for run in instance.get_runs()] == [True]
        assert instance.get_latest_materialization_event(dg.AssetKey("lora_adapter")) is None
        assert not instance.event_log_storage.get_concurrency_run_ids()
    assert not any(
        project.graph().store.is_locked(path.name) for path in project.path.glob(".lm_assets/locks/*")
    )


def test_step_that_runs_out_of_memory_is_repeated_in_smaller_parts(
    project, tmp_path, in_process, monkeypatch
):
    expected, real = (
        Project(tmp_path / "roomy", project.model).recipe(adapter=PLAIN).build(),
        step.chunked_loss,
    )

    def cramped(network, batch, targets):
        loss = real(network, batch, targets)  # Part of a gradient is in already.
        if len(batch.real) > 100:
            raise torch.OutOfMemoryError
        return loss

    monkeypatch.setattr(step, "chunked_loss", cramped)
    result = project.recipe(adapter=PLAIN).build()
    assert result.metrics["micro_batch_tokens"] <= 100
    assert losses(result)["train"] == pytest.approx(losses(expected)["train"], abs=1e-5)


def test_full_disk_is_explained_and_the_run_carries_on(project, in_process, monkeypatch):
    real = checkpointing._write

    def write(value, path):
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(
            resource.RLIMIT_FSIZE, (4096 if path.parent.name.endswith("4") else limits[0], limits[1])
        )
        try:
            return real(value, path)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    def no_room(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    project.recipe(adapter=PLAIN, train={"checkpoint_every": 2})
    for name, fault, message in (
        ("lm_assets.training.checkpoint.checkpoints._write", write, "Step 4 could not be saved"),
        ("lm_assets.store.store.publish_folder", no_room, "could not be stored.*No space"),
    ):
        with monkeypatch.context() as patched:
            patched.setattr(name, fault)
            with pytest.raises(UserError, match=message):
                project.build()
    assert "Resuming after step 2." in project.log
    assert project.build().metrics["resumed_from_step"] == 8


def test_stop_in_the_middle_of_a_later_epoch_changes_nothing(project, tmp_path, monkeypatch):
    monkeypatch.setattr(LocalBackend, "run", run_here)
    whole = Project(tmp_path / "whole", project.model)
    for each in (project, whole):
        each.write("data/a.jsonl", [{"prompt": f"Row {n}", "completion": "x" * n} for n in range(1, 11)])
        each.recipe(adapter=None, train={"steps": None, "epochs": 3, "batch_size": 2, "checkpoint_every": 1})
    stop_at(monkeypatch, 7)
    with pytest.raises(KeyboardInterrupt):
        project.build()
    # As the first checkpoint format had it.
    path = checkpoints(project)[-1] / "state.json"
    first = {key: value for key, value in json.loads(path.read_text()).items() if key != "hash"}
    path.write_text(json.dumps(first | {"format_version": 1}))
    resumed, expected = project.build(), whole.build()
    assert resumed.metrics["resumed_from_step"] == 7
    for name in ("losses.json", "row_losses.npy", "model.safetensors"):
        assert resumed.manifest["files"][name] == expected.manifest["files"][name]


def test_kill_while_an_old_checkpoint_is_deleted_leaves_no_half_of_it(tmp_path, monkeypatch):
    def killed(path, **_):
        next(path.glob("*.pt")).unlink()
        raise KeyboardInterrupt

    kept = Checkpoints(tmp_path)
    for number in (1, 2):
        kept.save(number, {}, {"weights": torch.ones(1)}, None)
    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr("shutil.rmtree", killed)
        kept.keep(1)
    assert kept.names() == ["step-00000002"]
    kept.keep(1)
    assert [path.name for path in kept.folder.path.iterdir()] == ["step-00000002"]
