"""The migration that gives old runs their records: killed, run twice at once, on S3, and not run at all."""

import json
import os
import shutil
import signal
import sys
from itertools import count
from pathlib import Path

import pytest
from s3fs import S3FileSystem

from lm_assets.registry.opening import open_project
from lm_assets.store.remote import Remote
from lm_assets.store.store import Store
from lm_assets_tests import storage
from lm_assets_tests.releases.frozen import assert_ends_as_released, last_line, models, stopped_runs, unpack

pytestmark = [pytest.mark.usefixtures("in_process"), pytest.mark.filterwarnings("ignore")]

STORE = "models/store"


def files(project):
    paths = (path for path in (project.path / ".lm_assets").rglob("*") if path.is_file())
    return {str(path.relative_to(project.path)): path.read_bytes() for path in paths}


def records(project):
    return {name: json.loads(text) for name, text in files(project).items() if name.endswith("/record.json")}


def migrating(project, killed_at=None):
    """Forks a process that opens the store, and is killed before its nth change to a file or an object."""
    if pid := os.fork():
        return pid
    changes, put = count(1), Remote.write_json

    def change():
        if next(changes) == killed_at:
            os.kill(os.getpid(), signal.SIGKILL)

    try:
        S3FileSystem.clear_instance_cache()
        sys.addaudithook(lambda event, _: event == "os.rename" and change())
        Remote.write_json = lambda *arguments, **options: change() or put(*arguments, **options)
        open_project(project.path)
        os._exit(0)
    finally:
        os._exit(1)


def status(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def kill_at_each_change(project):
    """Each try starts from what the one before it left. Returns the number of kills."""
    for kills in range(100):
        if (ended := status(migrating(project, killed_at=1 + kills % 3))) == 0:
            return kills
        assert ended == -signal.SIGKILL
    pytest.fail("Its tries make no progress.")


@pytest.mark.slow
@pytest.mark.parametrize("how", ["killed", "twice at once"])
def test_on_a_disk_it_ends_as_an_unbroken_one_and_changes_no_file(tmp_path, how):
    project, unbroken = (unpack("5b652e7_v1", tmp_path / name) for name in ("tried", "unbroken"))
    before = files(project)
    open_project(unbroken.path)
    if how == "killed":
        assert kill_at_each_change(project) > 10
    else:
        assert [status(pid) for pid in [migrating(project), migrating(project)]] == [0, 0]
    assert records(project) == records(unbroken)
    assert {f".lm_assets/runs/{run}/record.json" for run in models(project).values()} < records(
        project
    ).keys()
    assert before.items() <= files(project).items()


def test_a_read_only_store_is_read_and_left_as_it_is(tmp_path, monkeypatch):
    project = unpack("5b652e7_v1", tmp_path)
    before = files(project)
    monkeypatch.setattr(Store, "writable", False)  # File modes do not bind root.
    assert stopped_runs(project).keys() == {"stopped", "stopped_dpo", "stopped_grpo"}
    for command in (
        "verify",
        "plan",
        "trace prod",
        "compare --json",
        "answers",
        "gc",
        "chat prod --prompt Hi",
    ):
        assert project.command(*command.split())
    assert files(project) == before


@pytest.mark.slow
@pytest.mark.parametrize("how", ["killed", "twice at once"])
def test_on_s3_it_loses_nothing_and_another_machine_can_then_resume_and_export(tmp_path, how):
    project = unpack("5b652e7_s3", tmp_path)
    with storage.bucket(tmp_path / "s3") as server:
        server.files.put(f"{tmp_path}/bucket/", STORE, recursive=True)
        before = server.files.cat(STORE, recursive=True, on_error="omit")
        if how == "killed":
            assert kill_at_each_change(project) > 2
        else:
            twin = unpack("5b652e7_s3", tmp_path / "twin")
            assert [status(pid) for pid in [migrating(project), migrating(twin)]] == [0, 0]
        assert before.items() <= server.files.cat(STORE, recursive=True, on_error="omit").items()

        for path in project.path.iterdir():
            if path.is_dir():
                shutil.rmtree(path)
        (run,) = stopped_runs(project).values()
        assert_ends_as_released(
            Path(last_line(project, "resume", run)["path"]), tmp_path / "finished/stopped"
        )
        assert Path(last_line(project, "build", "prod/merged_model")["path"], "model.safetensors").exists()
