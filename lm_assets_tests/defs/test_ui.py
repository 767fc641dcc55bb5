"""One `dagster dev` serves all of these. Each test starts from a project that is built, and leaves it so."""

import re
import time
from contextlib import chdir, contextmanager
from urllib.parse import quote
from uuid import uuid4

import dagster as dg
import pytest

from lm_assets.defs.sensor import QUIET_SECONDS
from lm_assets.reports.plan import plan
from lm_assets_tests.defs.ui import LAPTOP, WIDE, eventually, running_ui
from lm_assets_tests.project import ORDERS, Project, path_without

pytestmark = pytest.mark.slow

NAMES = ["data/one/same.jsonl", "data/two/same.jsonl", "data/café, menu [v2].jsonl", "data/a...b|c.jsonl"]
KEYS = [*NAMES[:2], "data/café%2C menu %5Bv2%5D.jsonl", "data/a%2E..b%7Cc.jsonl"]
TRAINED = ("base_weights", "training_set", "svd_checkpoint", "lora_adapter")
EXPORTS = ("merged_model", "serving_adapter", "gguf_model")
TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def write_recipe(project, name="default", **changes):
    usual = {"evaluation": [{"no_worse_than_base": True}]}
    return project.recipe(name, data={"validation": 0.1, "template": "mine.jinja"}, **usual | changes)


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
        # Without llama.cpp, "Materialize all" skips gguf_model.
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
    assert checks(ui, "training_set") == ["SUCCEEDED"] * 7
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


def test_a_renamed_file_leaves_everything_fresh_as_the_plan_says(project, ui):
    ui.follow_files(True)
    (project.path / NAMES[3]).rename(project.path / "data/renamed, again.jsonl")

    def followed():
        keys = ui.asset("packed_shards", "partitionKeys")["partitionKeys"]
        return KEYS[3] not in keys and "data/renamed%2C again.jsonl" in keys

    eventually(lambda: followed() and ui.idle() and ui.sensor_says() == "Up to date.")
    assert project.to_build() == {}
    assert "packed_shards[data/renamed, again.jsonl]" in project.command("plan")
    assert all_fresh(ui)
    ui.open("/asset-groups/")
    ui.see("Materialized")
    assert not ui.page.get_by_text("Unsynced").count()


def test_a_variant_that_fails_its_threshold_loses_its_exports_and_nothing_else(project, ui):
    good, bad = "rates-lr0.005", "rates-lr1e-09"
    ui.follow_files(False)
    sweep = {"train.learning_rate": [1e-9, 0.005]}
    write_recipe(project, "rates", evaluation=[{"at_most": 6.5}], sweep=sweep)  # The base's loss is 6.8.
    by_dagster = project.materialize("tag:sweep=rates").stdout
    for output in (by_dagster, project.run("lm-assets", "build", "rates").stdout):
        assert re.search(rf"{good} .* passed .*\n{bad} .* FAILED ", output)

    ui.reload()
    earlier, made = ui.latest_backfill(), len(ui.materializations("rates/sweep"))
    ui.open("/asset-groups~" + quote('key:"rates-*/packed_shards"+', safe="") + "/")  # For fewer runs.
    ui.page.get_by_role("button", name="Materialize all").click()
    ui.page.get_by_role("button", name="Launch backfill").click()
    eventually(lambda: ui.latest_backfill() != earlier)
    eventually(lambda: ui.latest_backfill()["status"] != "REQUESTED", seconds=900)
    ui.follow_files(True)  # It tells the backfill what was skipped, where the daemon overwrote that.
    eventually(lambda: ui.latest_backfill()["status"] == "COMPLETED_SUCCESS")
    assert len(ui.materializations("rates/sweep")) > made
    statuses = ui.statuses()
    exports = [statuses[f"{name}/{asset}"] for name in (good, bad) for asset in EXPORTS]
    assert exports == ["FRESH", "FRESH", "MISSING", *["MISSING"] * 3]
    assert {statuses[f"{name}/{asset}"] for name in (good, bad) for asset in TRAINED} == {"FRESH"}
    assert [checks(ui, f"{name}/evaluation") for name in (good, bad)] == [["SUCCEEDED"], ["FAILED"]]
    ui.open(f"/runs/b/{ui.latest_backfill()['id']}")
    ui.see("100% completed")

    ui.page.set_viewport_size(LAPTOP)
    ui.open("/assets/rates/sweep")
    ui.see("FAILED", exact=True)
    ui.see_in_dialog("all columns", "peak_memory_gb")
    ui.open(f"/assets/{bad}/evaluation")
    ui.see_in_dialog("scores", "Change")
    ui.see_in_dialog("validation: worst", "Reference")
    ui.open(f"/assets/{bad}/evaluation?view=checks")
    ui.see("must be at most 6.5, or the model cannot be exported")
    ui.page.set_viewport_size(WIDE)
    (project.path / "recipes/rates.yaml").unlink()
    ui.reload()


def test_the_sensor_tries_again_after_a_restart_and_says_what_to_do_after_a_cancel(project, ui):
    ui.follow_files(True)
    with other_runs(project, 1) as (instance, (training,)):
        storage = instance.event_log_storage
        assert storage.claim_concurrency_slot("gpu", training, "train").is_claimed
        write_recipe(project, retrain=True, train={"steps": 1})
        (interrupted,) = eventually(lambda: storage.get_concurrency_run_ids() - {training})
        ui.stop()
        ui.start()
        (again,) = eventually(lambda: storage.get_concurrency_run_ids() - {training, interrupted})
        assert ui.outcome(interrupted) == "FAILURE"
        ui.terminate(again)
        assert ui.outcome(again) == "CANCELED"
        ui.see("Canceled", exact=True)
        assert storage.get_concurrency_run_ids() == {training}
    ui.see_sensor_say("Materialize lora_adapter to try again.")
    assert ui.sensor_says().startswith("Canceled: lora_adapter.")
    assert ui.idle()
    write_recipe(project)


def test_the_sensor_asks_for_a_reload_where_it_would_train_an_asset_that_is_not_loaded(project, ui):
    ui.follow_files(True)
    write_recipe(project, retrain=True, adapter=None)
    ui.see_sensor_say("now has `trained_model`; reload the definitions.")
    write_recipe(project)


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
    ui.see_sensor_say(f"Failed: {NAMES[1]}")
    assert failed_files(ui) == 1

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
    assert checks(ui, "training_set") == ["SUCCEEDED"] * 7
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
