import dagster as dg
import pytest

from lm_assets.defs import sensor
from lm_assets.defs.project import project_definitions
from lm_assets_tests.project import ORDERS, path_without

pytestmark = [pytest.mark.usefixtures("in_process"), pytest.mark.filterwarnings("ignore")]


class Daemon:
    """Ticks the real sensor, and runs what it requests."""

    def __init__(self, project, instance):
        self.instance, self.cursor = instance, None
        self.definitions = project_definitions(project.path)

    def settle(self):
        """Each run until the sensor is idle: its assets, its partitions and whether it succeeded."""
        runs = []
        while True:
            repository = self.definitions.get_repository_def()
            context = dg.build_sensor_context(self.instance, self.cursor, repository_def=repository)
            tick = repository.get_sensor_def("default_follow_files").evaluate_tick(context)
            self.cursor, self.said = tick.cursor, tick.skip_message
            if not tick.run_requests:
                return runs
            (request,) = tick.run_requests
            result = repository.get_job("__ASSET_JOB").execute_in_process(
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


def test_retrains_a_recipe_whose_parent_is_not_built(project, daemon):
    project.recipe("first", adapter=None, data={"max_length": 64}, train={"steps": 1})
    project.recipe(model={"name": None, "recipe": "first"}, adapter={"init": "default"}, retrain=True)
    assert daemon.settle()[-1] == ("lora_adapter", [], True)


def test_checks_warn_of_faults_in_the_data(project, daemon):
    def passed():
        keys = [key for checks in daemon.definitions.asset_checks for key in checks.check_keys]
        latest = daemon.instance.event_log_storage.get_latest_asset_check_execution_by_key(keys)
        return {key.name: record.evaluation.passed for key, record in latest.items()}

    assert list(passed().values()) == [True] * 6
    long = [
        {"prompt": "a " * 300, "completion": "b"},
        *({"prompt": f"{n}", "completion": "b " * 300} for n in range(5)),
    ]
    project.write(
        "data/d.jsonl", [*ORDERS[:2], {"what": 1}, {"prompt": "<|im_end|>", "completion": "c"}, *long]
    )
    project.write("held.jsonl", ORDERS[5:6])
    project.recipe(adapter={"init": "default"}, data={"allow_bad_rows": 0.2, "validation": ["held.jsonl"]})
    daemon.settle()
    assert list(passed().values()) == [False] * 6


@pytest.mark.parametrize("last", ["data/a.jsonl", "data/c.jsonl"])
def test_one_run_of_every_asset_trains_and_leaves_the_sensor_idle(project, daemon, last, monkeypatch):
    monkeypatch.setenv("PATH", path_without("convert_hf_to_gguf.py"))
    tags = {"dagster/asset_partition_range_start": "data/a.jsonl", "dagster/asset_partition_range_end": last}
    job = daemon.definitions.get_repository_def().get_job("__ASSET_JOB")
    job.execute_in_process(instance=daemon.instance, tags=tags)
    assert project.manifest("lora_adapter")["metrics"]["steps"] == 8
    assert daemon.settle() == []
