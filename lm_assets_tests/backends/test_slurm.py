"""The Slurm section of docs/clusters.md, followed on a real cluster of two nodes."""

import json
import os
import shutil
import signal
import subprocess
from contextlib import contextmanager

import dagster as dg
import pytest
import torch
from ruamel.yaml import YAML
from safetensors.torch import load_file

from lm_assets.backends.local import LocalBackend
from lm_assets.backends.slurm.submission import submissions
from lm_assets.defs.launch import project_history
from lm_assets.errors import UserError
from lm_assets.store.outputs import current_output
from lm_assets.store.shared import open_store
from lm_assets_tests.backends.slurm_cluster import slurm, two_nodes
from lm_assets_tests.defs.ui import eventually
from lm_assets_tests.images import vlms
from lm_assets_tests.project import BIN, ORDERS, ROOT, Project, code_blocks, losses, merged, run_here

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("cluster")]

MAIN_JOB = {"adapter": {"init": "default"}, "train": {"steps": 12}}
TEXT = """it's "$(touch x)" `y`; #z \\"""

# A tiny run would be over before any signal. With this, a turn's first step waits for one, or for a file.
HOLD_BACK = """
import contextlib, os, pathlib
from lm_assets.training import stopping

@contextlib.contextmanager
def deferred(real=stopping.deferred):
    with real():
        pathlib.Path(f"held-{os.environ.get('SLURM_RESTART_COUNT', 0)}-{os.environ['SLURM_PROCID']}").touch()
        while not (stopping.asked.wait(0.05) or pathlib.Path("go").exists()):
            pass
        yield

stopping.deferred = deferred
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with two_nodes(tmp_path_factory.mktemp("slurm")):
        yield


@pytest.fixture(scope="module")
def local(tmp_path_factory, llama):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LocalBackend, "run", run_here)
        return Project(tmp_path_factory.mktemp("local"), llama).recipe(**MAIN_JOB).build()


@pytest.fixture
def project(tmp_path, llama):
    yield Project(tmp_path / "Jo's $project", llama)
    slurm("scancel", f"--user={os.getuid()}")


def documented(block):
    return YAML(typ="safe").load(code_blocks("clusters.md", "yaml", "Slurm")[block])["slurm"]


def on_slurm(project, processes=2, held=False, **changes):
    setup = ["echo Set up."] + held * [f'export PYTHONPATH="$PWD/hold":{ROOT}']
    project.write("hold/sitecustomize.py", HOLD_BACK)
    settings = merged(documented(0), {"gpus_per_node": 1, "cpus": 1, "setup": setup} | changes)
    project.write("lm_assets.yaml", json.dumps({"slurm": settings}))
    return project.recipe(**merged(MAIN_JOB, {"train": {"processes": processes}}))


class Command:
    def __init__(self, project, process, log):
        self.project, self.process, self.log = project, process, log

    def wait_for(self, condition):
        def reached():
            ended = self.process.poll() is not None
            found = condition()
            assert found or not ended, self.log.read_text()
            return found

        return eventually(reached, 400, pause=0.1)

    def says(self, text):
        self.wait_for(lambda: text in self.log.read_text())

    def is_held(self, turn, processes=2):
        self.wait_for(lambda: len([*self.project.path.glob(f"held-{turn}-*")]) == processes)

    def ends(self, status=0):
        assert self.process.wait(400) == status, self.log.read_text()
        return self.log.read_text()


@contextmanager
def building(project, asset="lora_adapter"):
    with (log := project.path.parent / "log").open("w") as file:
        # The tests themselves may run with signals ignored, as under nohup.
        command = ["env", "--default-signal", BIN / "dagster", "asset", "materialize", "--select", asset]
        process = subprocess.Popen(
            command, cwd=project.path, stdout=file, stderr=file, start_new_session=True
        )
    try:
        yield Command(project, process, log)
    finally:
        process.kill()
        process.wait()


def jobs(project, shown="%A"):
    """Each job that the project has ever submitted."""
    lines = slurm("squeue", "--noheader", "--states=all", "--array", "--sort=i", f"--format=%Z|{shown}")
    return [line.partition("|")[2] for line in lines.splitlines() if line.startswith(f"{project.path}|")]


def status(project):
    entries = json.loads(project.command("status", "--json"))["assets"]
    (entry,) = (own for own in entries if own["asset"] == "lora_adapter")
    return f"{entry['state']}: {entry['reason']}"


def release(job):
    """Slurm holds a requeued job back for two minutes. A node refuses one that returns within a second."""
    eventually(lambda: slurm("squeue", "-h", "-j", job, "-o", "%T") == "PENDING", pause=0.1)
    slurm("scontrol", "update", f"JobId={job}", "StartTime=now+3")


def assert_matches(project, local):
    result = current_output(open_store(project.path), "default", "lora_adapter")
    assert (result.fingerprint, result.metrics["processes"]) == (local.fingerprint, 2)
    assert losses(result)["train"] == pytest.approx(losses(local)["train"], abs=1e-5)
    assert result.metrics["val_loss"] == pytest.approx(local.metrics["val_loss"], abs=1e-5)
    weights = [load_file(own.path / "adapter_model.safetensors") for own in (result, local)]
    torch.testing.assert_close(*weights, atol=1e-4, rtol=0)
    assert jobs(project) == [result.metrics["slurm_job"]]
    assert not [*submissions(open_store(project.path))]
    return result


def test_main_job_on_two_nodes_matches_the_local_run(project, local, monkeypatch):
    monkeypatch.setenv("SBATCH_ACCOUNT", "another")
    monkeypatch.setenv("SQUEUE_PARTITION", "cpu")
    on_slurm(project, options={"comment": TEXT, "hold": True})
    with building(project) as command:
        monkeypatch.delenv("SQUEUE_PARTITION")
        command.says("is pending (JobHeldUser)")
        (job,) = jobs(project)
        assert status(project) == f"queued: Slurm job {job} is pending (JobHeldUser)"
        assert jobs(project, "%P %a %l %D %m %b %k") == [f"gpu my-lab 4:00:00 2 200G gres:gpu:a100:1 {TEXT}"]
        slurm("scontrol", "release", job)
        command.ends()
    assert_matches(project, local)
    assert (project.path / f".lm_assets/slurm/{job}_0_log.out").read_text().startswith("Set up.\n")

    monkeypatch.chdir(project.path)
    with project_history() as history:
        made = history.get_latest_materialization_event(dg.AssetKey("lora_adapter"))
        assert made.asset_materialization.metadata["slurm_job"].value == job
        said = "\n".join(entry.user_message for entry in history.all_logs(made.run_id))
    assert f"Slurm job {job} is running on n[1-2]." in said and "step 12 of 12, loss" in said


def test_job_saves_and_requeues_before_its_time_limit_and_a_preemption(project, local):
    with building(on_slurm(project, held=True)) as command:
        command.is_held(0)
        (job,) = jobs(project)
        slurm("scancel", "--batch", "--signal=USR2", job)  # As Slurm does before the limit.
        command.says(f"Slurm job {job} was requeued, and is pending")
        release(job)
        command.is_held(1)
        slurm("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--output=/dev/null", "--wrap=true")
        command.says("Stopped after saving step 2.")
        project.write("go", "")
        release(job)
        said = command.ends()
    assert "Stopped after saving step 1.\n" in said and "is near its time limit" in said
    assert assert_matches(project, local).metrics["resumed_from_step"] == 2
    assert "Restarts=2" in slurm("scontrol", "show", "job", job)


def test_job_outlives_its_killed_commands_and_is_submitted_once(project, local, tmp_path, monkeypatch):
    # The first command dies as it calls sbatch, which then takes until the second has started.
    slow = project.write(
        "slow/sbatch",
        '#!/bin/sh\ntouch called\nuntil [ -e reply ]; do sleep 0.1; done\nPATH=${PATH#*:} exec sbatch "$@"\n',
    )
    slow.chmod(0o755)
    on_slurm(project, held=True)
    with monkeypatch.context() as patch:
        patch.setenv("PATH", str(slow.parent), prepend=os.pathsep)
        with building(project) as command:
            command.wait_for((project.path / "called").exists)
    with building(project) as command:
        command.says("Building lora_adapter")
        project.write("reply", "")
        command.says("which an earlier command submitted")
        command.is_held(0)
        os.killpg(command.process.pid, signal.SIGHUP)
        command.ends(-signal.SIGHUP)
    (job,) = jobs(project)
    assert status(project) == f"running: Slurm job {job} is running on n[1-2]"

    # No recipe wants the job's data now, and no output links to it.
    project.recipe(data={"limit": 40}).build(asset="training_set")
    assert f"Slurm job {job} is running" in project.command("gc", "--delete", "--abandon-after", "0")
    assert "cancel that first" in project.command("gc", "--abandon", local.fingerprint[:12], status=1)
    project.write("go", "")
    eventually(lambda: jobs(project, "%T") == ["COMPLETED"], 400, pause=0.2)
    project.command("gc", "--delete")
    assert status(on_slurm(project)).startswith(f"finished: Slurm job {job} has finished")
    project.build()
    assert project.built == ["lora_adapter"]
    assert "resumed_from_step" not in assert_matches(project, local).metrics


def test_ctrl_c_cancels_the_job_which_saves_first(project):
    with building(on_slurm(project, processes=1, held=True)) as command:
        command.is_held(0, processes=1)
        os.killpg(command.process.pid, signal.SIGINT)
        said = command.ends(130)
    (job,) = jobs(project)
    assert f"Stopped after saving step 1. Slurm job {job} was cancelled." in said
    assert jobs(project, "%T") == ["CANCELLED"]
    assert status(project) == "stopped: was stopped, and carries on from step 1"


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"partition": "gpus"}, r"sbatch refused the job \(invalid partition specified: gpus"),
        ({"setup": ["modul load cuda", "true"]}, r"(?s)job \d+ failed.*modul: command not found"),
        ({"partition": "closed"}, r"Slurm job \d+ was cancelled\. The same command"),
    ],
)
def test_job_that_is_refused_fails_or_is_cancelled_from_outside_says_so(project, changes, message):
    class CancellingLog(list):
        def append(self, line):
            if "is pending (PartitionDown)" in line:
                slurm("scancel", *jobs(project))

    project.log = CancellingLog()
    with pytest.raises(UserError, match=message):
        on_slurm(project, **changes).build()
    assert status(project).startswith("stopped: failed: ")


def with_files(project, **data):
    for number in range(3):
        project.write(f"data/{number}.jsonl", ORDERS[20 * number :][:20])
    return on_slurm(project, data=documented(1)["data"] | data)


def test_files_are_built_by_job_arrays_as_they_are_here(project, tmp_path):
    here = with_files(Project(tmp_path / "here", project.model))
    (here.path / "lm_assets.yaml").unlink()
    assert with_files(project).examples() == here.examples()
    tasks = [line.split() for line in jobs(project, "%F %K %P %a")]
    assert sorted(own[1:] for own in tasks) == [[index, "cpu", "my-lab"] for index in "001122"]
    assert len({own[0] for own in tasks}) == 2  # One reads, and one tokenizes.

    project.write("data/3.jsonl", "{\n")
    with pytest.raises(UserError, match=r"3\.jsonl"):
        project.build(asset="training_set")


def test_array_is_found_again_and_cancelled(project):
    with building(with_files(project, partition="closed"), "training_set") as command:
        command.says("is pending (PartitionDown)")
    with building(project, "training_set") as command:
        command.says("is pending (PartitionDown)")
        command.process.send_signal(signal.SIGINT)
        command.ends(130)
    assert len(set(jobs(project, "%F"))) == 1 and set(jobs(project, "%T")) == {"CANCELLED"}


def test_files_beyond_the_longest_array_are_sent_in_parts(project):
    """The cluster's `MaxArraySize` is 4."""
    with_files(project)
    for number in range(3, 6):
        project.write(f"data/{number}.jsonl", ORDERS[100 + number : 101 + number])
    project.build(asset="training_set")
    assert len(jobs(project, "%F %K")) == 12
    assert len(set(jobs(project, "%F"))) > 2


# `MaxSubmitJobs` needs Slurm's accounting, which this cluster lacks.
AT_MOST_TWO_JOBS = """#!/bin/sh
last=$(echo "$@" | sed -n 's/.*--array=0-\\([0-9]*\\).*/\\1/p')
if [ $(($(squeue --noheader --array | wc -l) + ${last:-0})) -ge 2 ]; then
    echo "sbatch: error: AssocMaxSubmitJobLimit" >&2
    echo "sbatch: error: Batch job submission failed: Job violates accounting/QOS policy" >&2
    exit 1
fi
exec SBATCH "$@"
"""


@pytest.mark.parametrize("asset", ["training_set", "svd_checkpoint"])
def test_a_limit_on_submitted_jobs_is_waited_for_and_kept_to(project, monkeypatch, asset):
    with_files(project) if asset == "training_set" else on_slurm(project).recipe(adapter={"init": "eva"})
    others = [slurm("sbatch", "--parsable", "--partition=closed", "--wrap=true") for _ in range(2)]
    limited = project.write("bin/sbatch", AT_MOST_TWO_JOBS.replace("SBATCH", shutil.which("sbatch")))
    limited.chmod(0o755)
    monkeypatch.setenv("PATH", str(limited.parent), prepend=os.pathsep)
    with building(project, asset) as command:
        command.says("takes no more of your jobs")
        slurm("scancel", *others)
        command.ends(0)
    assert (project.path / "outputs/default" / asset).exists()


def test_images_are_encoded_and_trained_on_in_batch_jobs(project, tmp_path, in_process):
    project.model = vlms.save(tmp_path / "idefics", "idefics3")
    expected = vlms.labelled(Project(tmp_path / "local", project.model)).recipe(**MAIN_JOB).build()
    done = on_slurm(vlms.labelled(project), processes=1).run("lm-assets", "build")
    assert "6 encoded" in done.stdout + done.stderr
    built = current_output(open_store(project.path), "default", "lora_adapter")
    assert losses(built)["train"] == pytest.approx(losses(expected)["train"], rel=1e-4)
