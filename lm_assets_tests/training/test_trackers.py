import json
import socket

import pytest
import wandb
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from wandb.proto.wandb_internal_pb2 import Record

from lm_assets.training import trackers
from lm_assets_tests.training.test_loop import losses, stop_at

pytestmark = pytest.mark.slow


def wandb_records(path):
    """A .wandb file is a LevelDB log: 32 KiB blocks of fragments, after a 7-byte header."""
    data, at, pending = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if -at % 32768 in range(1, 7):
            at += -at % 32768
            continue
        length, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        pending, at = pending + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):
            yield Record.FromString(pending)
            pending = b""


def test_resumed_run_continues_in_both_trackers(project, in_process, monkeypatch):
    project.recipe(
        adapter={"init": "default"},
        train={"checkpoint_every": 4},
        tracking={"trackers": ["wandb", "tensorboard"]},
    )
    stop_at(monkeypatch, 4)
    with pytest.raises(KeyboardInterrupt):
        project.build()
    result = project.build()
    wandb.teardown()  # Later tests' workers would otherwise inherit this process's wandb service.
    links, expected = result.metrics["trackers"], losses(result)["train"]

    board = EventAccumulator(str(project.path / links["tensorboard"])).Reload()
    assert [event.value for event in board.Scalars("train/loss")] == pytest.approx(expected)
    files = sorted((project.path / links["wandb"]).parent.glob("offline-run-*/*.wandb"))
    records = [record for file in files for record in wandb_records(file)]
    rows = [
        {i.key or i.nested_key[0]: json.loads(i.value_json) for i in r.history.item}
        for r in records
        if r.HasField("history")
    ]
    assert len(files) == 2
    assert len({record.run.run_id for record in records if record.HasField("run")}) == 1
    assert [row["train/loss"] for row in rows] == pytest.approx(expected)
    assert [row["_step"] for row in rows] == list(range(1, 9))
    assert rows[-1]["validation/loss"] == pytest.approx(result.metrics["val_loss"])


@pytest.mark.parametrize("key", ["", "0" * 40], ids=["not logged in", "server down"])
def test_wandb_that_cannot_be_reached_does_not_stop_training(project, in_process, monkeypatch, tmp_path, key):
    monkeypatch.setattr(trackers, "_PATIENCE_SECONDS", 4)
    wandb.teardown()  # It reads the variables as it starts.
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{closed.getsockname()[1]}")
        monkeypatch.setenv("WANDB_MODE", "online")
        monkeypatch.setenv("HOME", str(tmp_path))
        monkeypatch.setenv("WANDB_API_KEY", key) if key else monkeypatch.delenv(
            "WANDB_API_KEY", raising=False
        )
        result = project.recipe(adapter={"init": "default"}, tracking={"trackers": ["wandb"]}).build()
    wandb.teardown()
    assert result.metrics["steps"] == 8
    assert any("Logging offline" in line for line in project.log)
    assert "offline-run" in result.metrics["trackers"].get("wandb", ""), "\n".join(project.log)


def test_tracker_that_fails_midway_is_dropped(project, in_process, monkeypatch):
    def fail(*_, **__):
        raise OSError("disk gone")

    monkeypatch.setattr("torch.utils.tensorboard.SummaryWriter.add_scalar", fail)
    assert (
        project.recipe(adapter={"init": "default"}, tracking={"trackers": ["tensorboard"]})
        .build()
        .metrics["steps"]
        == 8
    )
    dropped = [line for line in project.log if "goes on without" in line]
    assert dropped == ["Training goes on without tensorboard: disk gone"]
