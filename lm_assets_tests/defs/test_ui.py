"""One `dagster dev` serves all of these. Each test starts from a project that is built, and leaves it so."""

import re
import time
from contextlib import chdir, contextmanager
from uuid import uuid4

import dagster as dg
import pytest

from lm_assets.defs.sensor import QUIET_SECONDS
from lm_assets.reports.plan import plan
from lm_assets_tests.defs.ui import eventually, running_ui
from lm_assets_tests.project import ORDERS, Project, path_without

NAMES = ["data/one/same.jsonl", "data/two/same.jsonl", "data/café, menu [v2].jsonl", "data/a...b|c.jsonl"]
KEYS = [*NAMES[:2], "data/café%2C menu %5Bv2%5D.jsonl", "data/a%2E..b%7Cc.jsonl"]
TRAINED = ("base_weights", "training_set", "svd_checkpoint", "lora_adapter")
TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def write_recipe(project, **changes):
    usual = {"evaluation": [{"no_worse_than_base": True}]}
    return project.recipe(data={"validation": 0.1, "template": "mine.jinja"}, **usual | changes)


@pytest.fixture(scope="module")
def project(tmp_path_factory, llama):
    project = Project(tmp_path_factory.mktemp("ui") / "project", llama)
    for number, name in enumerate(NAMES):
        project.write(name, ORDERS[number * 20 : number * 20 + 20])
    project.write("mine.jinja", TEMPLATE)
    write_recipe(project).materialize()
    return project


@pytest.fixture(scope="module")
def ui(project):
    with pytest.MonkeyPatch.context() as patch:
        # Without llama.cpp, "Materialize all" passes over gguf_model.
        patch.setenv("PATH", path_without("convert_hf_to_gguf.py"))
        with running_ui(project.path) as ui:
            yield ui


@contextmanager
def other_runs(project, count):
    """Runs that go on for as long as the context does. Gives the history, and their ids."""
    with chdir(project.path), dg.DagsterInstance.from_config(".") as instance:
        runs = [str(uuid4()) for _ in range(count)]
        for run in runs:
            instance.add_run(dg.DagsterRun("other", run, status=dg.DagsterRunStatus.STARTED))
        try:
            yield instance, runs
        finally:
            for run in runs:
                instance.event_log_storage.free_concurrency_slots_for_run(run)
                instance.delete_run(run)


def checks(ui, asset):
    """Whether each passed, as the UI has it for the latest materialization."""
    fields = "assetChecksOrError {... on AssetChecks {checks {executionForLatestMaterialization {status}}}}"
    found = ui.asset(asset, fields)["assetChecksOrError"]["checks"]
    return [(check["executionForLatestMaterialization"] or {}).get("status") for check in found]


def failed_files(ui):
    return ui.asset("packed_shards", "partitionStats {numFailed}")["partitionStats"]["numFailed"]


def all_fresh(ui):
    statuses = ui.statuses()
    files = [
        ui.asset(name, "staleStatusByPartition")["staleStatusByPartition"]
        for name in ("raw_corpus", "packed_shards")
    ]
    return {statuses[name] for name in TRAINED} | {*files[0], *files[1]} == {"FRESH"}


def test_ui_follows_the_files_and_trains(project, ui):
    (command_line_run,) = ui.runs()
    assert sorted(ui.asset("raw_corpus", "partitionKeys")["partitionKeys"]) == sorted(KEYS)
    assert all_fresh(ui)
    assert checks(ui, "training_set") == ["SUCCEEDED"] * 6
    ui.open("/runs")
    ui.page.get_by_text(command_line_run["id"][:8]).first.wait_for()

    project.write("data/new file.jsonl", ORDERS[100:120])
    project.write(NAMES[2], ORDERS[120:140])
    (project.path / NAMES[0]).unlink()
    eventually(lambda: len(ui.materializations("training_set")) == 2 and ui.idle())
    for asset in ("raw_corpus", "packed_shards"):
        assert sorted(event["partition"] for event in ui.materializations(asset)[4:]) == [
            KEYS[2],
            "data/new file.jsonl",
        ]
    assert sorted(ui.asset("raw_corpus", "partitionKeys")["partitionKeys"]) == sorted(
        [*KEYS[1:], "data/new file.jsonl"]
    )
    assert len(ui.materializations("lora_adapter")) == 1
    assert [ui.statuses()[name] for name in TRAINED] == ["FRESH", "FRESH", "STALE", "STALE"]
    ui.open("/asset-groups/")
    ui.page.get_by_text("Unsynced").first.wait_for()

    ui.open("/assets/lora_adapter")
    ui.page.get_by_role("button", name="Materialize").first.click()
    eventually(lambda: len(ui.materializations("lora_adapter")) == 2 and ui.idle())
    assert all_fresh(ui)
    assert {run["status"] for run in ui.runs()} == {"SUCCESS"}
    ui.open("/assets/lora_adapter")
    ui.page.get_by_text("val_loss", exact=True).first.wait_for()
    ui.page.get_by_role("row").filter(has_text="loss_curve").get_by_text("Show Markdown").click()
    assert (
        ui.page.get_by_alt_text("Loss curve").evaluate(
            "image => image.decode().then(() => image.naturalWidth)"
        )
        == 640
    )

    # A backfill by hand, of partitions that are not neighbours.
    chosen = ui.asset("packed_shards", "partitionKeys")["partitionKeys"][::2]
    before = len(ui.materializations("packed_shards"))
    ui.backfill(chosen)
    eventually(lambda: len(ui.materializations("packed_shards")) == before + 2 and ui.idle())
    assert sorted(event["partition"] for event in ui.materializations("packed_shards")[before:]) == sorted(
        chosen
    )
    time.sleep(QUIET_SECONDS + 2)
    assert all_fresh(ui)

    ui.open("/asset-groups/")
    ui.page.get_by_role("button", name="Materialize all").click()
    ui.page.get_by_role("dialog").get_by_text("All", exact=True).click()
    ui.page.get_by_role("button", name="Launch").click()
    eventually(lambda: ui.materializations("merged_model") and ui.idle())
    assert all_fresh(ui)
    assert {ui.statuses()[name] for name in ("evaluation", "merged_model", "serving_adapter")} == {"FRESH"}
    assert {run["status"] for run in ui.runs()} == {"SUCCESS"}


def test_a_recipe_that_is_edited_without_a_reload_works_or_names_its_fault(project, ui):
    ui.follow_files(False)
    write_recipe(project, evaluation=[{}])
    assert ui.outcome(ui.launch("evaluation")) == "SUCCESS"

    write_recipe(project, train={"step": 1})
    run = ui.launch("lora_adapter")
    assert ui.outcome(run) == "FAILURE"
    ui.open(f"/runs/{run}?logs=type%3ASTEP_FAILURE")
    ui.see(re.compile("recipes/default.yaml.*did you mean `train.steps`"))

    ui.reload()
    ui.open("/assets/recipe_fault")
    ui.see(re.compile("recipes/default.yaml.*train.step"))
    write_recipe(project)
    assert ui.outcome(ui.launch("lora_adapter")) == "SUCCESS"
    ui.reload()
    assert all_fresh(ui)


def test_a_failed_file_is_named_and_clears_when_its_bad_row_goes(project, ui):
    ui.follow_files(True)
    good = (project.path / NAMES[1]).read_text()
    project.write(NAMES[1], good + "{oops\n")
    eventually(lambda: "Failed" in ui.sensor_says())
    assert failed_files(ui) == 1
    ui.open("/locations/lm_assets.definitions/sensors/default_follow_files")
    ui.page.get_by_role("link", name="0 runs requested").or_(
        ui.page.get_by_role("button", name="0 runs requested")
    ).first.click()
    ui.see(f"Failed: {NAMES[1]}")

    project.write(NAMES[1], good)
    eventually(lambda: ui.sensor_says() == "Up to date." and ui.idle())
    assert failed_files(ui) == 0
    ui.open("/assets/packed_shards?view=partitions")
    ui.see("Materialized (4)")
    ui.see("Failed (0)")
    assert all_fresh(ui)


def test_a_threshold_that_holds_an_export_back_shows_as_failed(project, ui):
    ui.follow_files(False)
    write_recipe(project, evaluation=[{"no_worse_than_base": True, "at_most": 0.001}])
    ui.reload()
    assert ui.outcome(ui.launch("merged_model")) == "FAILURE"
    assert sorted(checks(ui, "evaluation")) == ["FAILED", "SUCCEEDED"]
    assert checks(ui, "training_set") == ["SUCCEEDED"] * 6
    ui.open("/assets/evaluation?view=checks&checkDetail=validation_at_most")
    ui.see("must be at most 0.001")
    assert not ui.page.get_by_text("Not evaluated").count()
    write_recipe(project)


def test_the_ui_and_the_plan_agree_after_a_template_is_edited(project, ui):
    ui.follow_files(False)
    project.write("mine.jinja", TEMPLATE.replace(": ", " says: ").replace("assistant:", "assistant says:"))
    ui.reload()
    entries = [entry for entry in plan(project.graph()) if not entry["partition"]]
    planned = {entry["asset"]: "STALE" if entry["action"] == "build" else "FRESH" for entry in entries}
    assert planned == dict(zip(TRAINED, ["FRESH", "STALE", "STALE", "STALE"], strict=True))
    assert planned.items() <= ui.statuses().items()
    ui.open("/asset-groups/")
    ui.see("Unsynced")

    project.write("mine.jinja", TEMPLATE)
    ui.reload()
    assert all_fresh(ui)


def test_a_run_that_waits_for_the_gpu_can_be_terminated(project, ui):
    ui.follow_files(False)
    with other_runs(project, 1) as (instance, (training,)):
        storage = instance.event_log_storage
        assert storage.claim_concurrency_slot("gpu", training, "train").is_claimed
        run = ui.launch("lora_adapter")
        eventually(lambda: run in storage.get_concurrency_run_ids())
        ui.open(f"/runs/{run}")
        ui.page.get_by_role("button", name="Terminate").click()
        ui.page.get_by_role("dialog").get_by_role("button", name="Terminate").click()
        assert ui.outcome(run) == "CANCELED"
        ui.open(f"/runs/{run}")
        ui.see("Canceled", exact=True)
        assert storage.get_concurrency_run_ids() == {training}


def test_a_queued_backfill_builds_its_partitions_though_the_sensor_ticks(project, ui):
    ui.follow_files(True)
    keys = ui.asset("packed_shards", "partitionKeys")["partitionKeys"]
    paths = {file.partition: file.path for file in project.graph().resolved.sources}
    chosen, before = [*keys[:2], keys[3]], len(ui.materializations("packed_shards"))

    def queued():
        return [run for run in ui.runs() if run["status"] == "QUEUED"]

    with other_runs(project, 10):  # As many as Dagster runs at once.
        ui.backfill(chosen)
        by_hand = {run["id"] for run in eventually(lambda: len(queued()) == 2 and queued())}
        # To take these in one run, the sensor would move them past the others.
        edited = {paths[key]: paths[key].read_text() for key in keys[::2]}
        for path, text in edited.items():
            path.write_text(text + "\n")
        eventually(lambda: len(queued()) > 2)
        ui.follow_files(False)
        for path, text in edited.items():
            path.write_text(text)
    assert {ui.outcome(run) for run in by_hand} == {"SUCCESS"}
    events = ui.materializations("packed_shards")[before:]
    assert sorted(event["partition"] for event in events if event["runId"] in by_hand) == sorted(chosen)
    ui.open("/runs?view=backfills")
    ui.see("Success")
    eventually(ui.idle)
