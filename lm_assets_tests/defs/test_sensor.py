import os
import socket

import dagster as dg
import pytest

from lm_assets.defs import sensor
from lm_assets.defs.project import project_definitions
from lm_assets.engine.builder import Builder
from lm_assets_tests.project import ORDERS, path_without

pytestmark = [pytest.mark.usefixtures("in_process"), pytest.mark.filterwarnings("ignore")]


class Daemon:
    """Ticks the real sensor, and runs what it requests."""

    def __init__(self, project, instance):
        self.instance, self.cursor = instance, None
        self.definitions = project_definitions(project.path)

    def tick(self):
        """What the sensor requests, if anything."""
        repository = self.definitions.get_repository_def()
        context = dg.build_sensor_context(self.instance, self.cursor, repository_def=repository)
        tick = repository.get_sensor_def("default_follow_files").evaluate_tick(context)
        self.cursor, self.said = tick.cursor, tick.skip_message
        return tick.run_requests

    def start(self, status, **tags):
        """Records the run that the sensor requests, without running it."""
        (request,) = self.tick()
        selection = frozenset(request.asset_selection)
        run = dg.DagsterRun("__ASSET_JOB", status=status, tags=request.tags | tags, asset_selection=selection)
        return self.instance.add_run(run)

    def settle(self):
        """Each run until the sensor is idle: its assets, its partitions and whether it succeeded."""
        runs = []
        while requests := self.tick():
            (request,) = requests
            job = self.definitions.get_repository_def().get_job("__ASSET_JOB")
            result = job.execute_in_process(
                instance=self.instance,
                asset_selection=request.asset_selection,
                tags=request.tags,
                raise_on_error=False,
            )
            last = request.asset_selection[-1]
            events = [
                e.materialization for e in result.get_asset_materialization_events() if e.asset_key == last
            ]
            runs.append(
                (
                    last.to_user_string(),
                    sorted(event.partition for event in events if event.partition),
                    result.success,
                )
            )
            assert len(runs) < 5
        return runs


@pytest.fixture
def daemon(project, monkeypatch, tmp_path):
    monkeypatch.setattr(sensor, "QUIET_SECONDS", -1)
    for number, name in enumerate("abc"):
        project.write(f"data/{name}.jsonl", ORDERS[number * 10 : number * 10 + 10])
    project.recipe(adapter={"init": "default"})
    with dg.instance_for_test() as instance:
        daemon = Daemon(project, instance)
        assert daemon.settle() == [("packed_shards", [f"data/{name}.jsonl" for name in "abc"], True), INDEXED]
        yield daemon


INDEXED = ("training_set", [], True)


@pytest.mark.slow
def test_edit_and_its_reversal_are_both_followed(project, daemon):
    for rows in (ORDERS[50:60], ORDERS[:10]):
        project.write("data/a.jsonl", rows)
        assert daemon.settle() == [("packed_shards", ["data/a.jsonl"], True), INDEXED]
    (project.path / "data/a.jsonl").touch()
    assert daemon.settle() == []


def test_bad_file_fails_once_and_the_others_build(project, daemon):
    project.write("data/a.jsonl", "{oops\n")
    project.write("data/c.jsonl", ORDERS[50:60])
    assert daemon.settle() == [("packed_shards", ["data/c.jsonl"], False)]
    assert daemon.said.startswith("training_set waits. Failed: data/a.jsonl.\ndata/a.jsonl")
    (project.path / "data/a.jsonl").unlink()
    assert daemon.settle() == [INDEXED]
    assert sorted(daemon.instance.get_dynamic_partitions("default_files")) == ["data/b.jsonl", "data/c.jsonl"]


@pytest.mark.slow
def test_a_killed_run_is_tried_again_but_not_for_ever_and_a_canceled_one_is_not(project, daemon):
    status, advice = dg.DagsterRunStatus, "\nMaterialize training_set to try again."
    gone = {"lm_assets/process": f"{socket.gethostname()}:{os.getpid()}:0"}  # Another process had this id.
    project.write("data/a.jsonl", ORDERS[50:60])
    killed = [daemon.start(status.STARTED, **gone).run_id for _ in range(5)]
    assert daemon.settle() == []
    assert daemon.said == f"training_set waits. Interrupted 5 times: data/a.jsonl.{advice}"
    assert {daemon.instance.get_run_by_id(run).status for run in killed} == {status.FAILURE}

    project.write("data/a.jsonl", ORDERS[60:70])
    run = daemon.start(status.STARTED)
    assert (daemon.settle(), daemon.said) == ([], "training_set waits. Being built: data/a.jsonl.")
    daemon.instance.report_run_canceled(run)
    assert (daemon.settle(), daemon.said) == ([], f"training_set waits. Canceled: data/a.jsonl.{advice}")
    job = daemon.definitions.get_repository_def().get_job("__ASSET_JOB")
    job.execute_in_process(instance=daemon.instance, asset_selection=[dg.AssetKey("training_set")])
    assert (daemon.settle(), daemon.said) == ([], "Up to date.")


def test_a_run_that_is_interrupted_inside_a_step_is_tried_again(project, daemon, monkeypatch):
    def interrupt_once(*_):
        monkeypatch.setattr(Builder, "ensure", ensure)
        raise dg.DagsterExecutionInterruptedError

    ensure = Builder.ensure
    monkeypatch.setattr(Builder, "ensure", interrupt_once)
    project.write("data/a.jsonl", ORDERS[50:60])
    assert daemon.settle() == [
        ("packed_shards", [], False),
        ("packed_shards", ["data/a.jsonl"], True),
        INDEXED,
    ]


def test_file_that_is_still_being_written_is_left(project, daemon, monkeypatch):
    with project.write("data/d.jsonl", ORDERS[50:60]).open("a"):
        assert daemon.settle() == []
    assert daemon.said == "training_set waits. Being written: data/d.jsonl."
    monkeypatch.setattr(sensor, "QUIET_SECONDS", 3600)
    assert daemon.settle() == []
    assert "data/d.jsonl" not in daemon.instance.get_dynamic_partitions("default_files")
    monkeypatch.setattr(sensor, "QUIET_SECONDS", -1)
    assert daemon.settle() == [("packed_shards", ["data/d.jsonl"], True), INDEXED]


def test_retrains_only_where_the_recipe_asks(project, daemon):
    assert not (project.path / "outputs/default/lora_adapter").exists()
    project.recipe(adapter={"init": "default"}, retrain=True)
    assert daemon.settle() == [("lora_adapter", [], True)]


@pytest.mark.slow
def test_retrains_a_recipe_whose_parent_is_not_built(project, daemon):
    project.recipe("first", adapter=None, data={"max_length": 64}, train={"steps": 1})
    project.recipe(model={"name": None, "recipe": "first"}, adapter={"init": "default"}, retrain=True)
    assert daemon.settle()[-1] == ("lora_adapter", [], True)


@pytest.mark.slow
def test_checks_warn_of_faults_in_the_data(project, daemon):
    def passed():
        keys = [key for checks in daemon.definitions.asset_checks for key in checks.check_keys]
        latest = daemon.instance.event_log_storage.get_latest_asset_check_execution_by_key(keys)
        return {key.name: record.evaluation.passed for key, record in latest.items()}

    assert list(passed().values()) == [True] * 7
    long = [
        {"prompt": "a " * 300, "completion": "b"},
        *({"prompt": f"{n}", "completion": "b " * 300} for n in range(5)),
    ]
    project.write(
        "data/d.jsonl", [*ORDERS[:2], {"what": 1}, {"prompt": "<|im_end|>", "completion": "c"}, *long]
    )
    project.write("held.jsonl", ORDERS[5:6])
    data = {
        "allow_bad_rows": 0.2,
        "validation": ["held.jsonl"],
        "max_length": 256,
        "special_tokens": "tokens",
    }
    project.recipe(adapter={"init": "default"}, data=data)
    daemon.settle()
    # The row that the validation file shares is left out of training, so it is no fault.
    assert {name for name, outcome in passed().items() if outcome} == {"validation_overlap", "personal_data"}


@pytest.mark.slow
@pytest.mark.parametrize("last", ["data/a.jsonl", "data/c.jsonl"])
def test_one_run_of_every_asset_trains_and_leaves_the_sensor_idle(project, daemon, last, monkeypatch):
    monkeypatch.setenv("PATH", path_without("convert_hf_to_gguf.py"))
    tags = {"dagster/asset_partition_range_start": "data/a.jsonl", "dagster/asset_partition_range_end": last}
    job = daemon.definitions.get_repository_def().get_job("__ASSET_JOB")
    job.execute_in_process(instance=daemon.instance, tags=tags)
    assert project.manifest("lora_adapter")["metrics"]["steps"] == 8
    assert daemon.settle() == []
