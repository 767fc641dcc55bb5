import time

from lm_assets.defs.sensor import QUIET_SECONDS
from lm_assets_tests.defs.ui import eventually, running_ui
from lm_assets_tests.project import ORDERS, path_without

NAMES = ["data/one/same.jsonl", "data/two/same.jsonl", "data/café, menu [v2].jsonl", "data/a...b|c.jsonl"]
KEYS = [*NAMES[:2], "data/café%2C menu %5Bv2%5D.jsonl", "data/a%2E..b%7Cc.jsonl"]
TRAINED = ("base_weights", "training_set", "svd_checkpoint", "lora_adapter")


def all_fresh(ui):
    statuses = ui.statuses()
    files = [
        ui.asset(name, "staleStatusByPartition")["staleStatusByPartition"]
        for name in ("raw_corpus", "packed_shards")
    ]
    return {statuses[name] for name in TRAINED} | {*files[0], *files[1]} == {"FRESH"}


def test_ui_follows_the_files_and_trains(project, monkeypatch):
    # Without llama.cpp, "Materialize all" passes over gguf_model.
    monkeypatch.setenv("PATH", path_without("convert_hf_to_gguf.py"))
    for number, name in enumerate(NAMES):
        project.write(name, ORDERS[number * 20 : number * 20 + 20])
    project.recipe(data={"validation": 0.1}, evaluation=[{"no_worse_than_base": True}]).materialize()

    with running_ui(project.path) as ui:
        (command_line_run,) = ui.runs()
        assert sorted(ui.asset("raw_corpus", "partitionKeys")["partitionKeys"]) == sorted(KEYS)
        assert all_fresh(ui)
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
        names = ", ".join(f'"{key}"' for key in chosen)
        before = len(ui.materializations("packed_shards"))
        ui.query(
            'mutation {launchPartitionBackfill(backfillParams: {assetSelection: [{path: ["packed_shards"]}], '
            f"partitionNames: [{names}]}}) {{__typename}}}}"
        )
        eventually(lambda: len(ui.materializations("packed_shards")) == before + 2 and ui.idle())
        assert sorted(
            event["partition"] for event in ui.materializations("packed_shards")[before:]
        ) == sorted(chosen)
        time.sleep(QUIET_SECONDS + 2)
        assert all_fresh(ui)

        ui.open("/asset-groups/")
        ui.page.get_by_role("button", name="Materialize all").click()
        ui.page.get_by_role("dialog").get_by_text("All", exact=True).click()
        ui.page.get_by_role("button", name="Launch").click()
        eventually(lambda: ui.materializations("merged_model") and ui.idle())
        assert all_fresh(ui)
        assert {ui.statuses()[name] for name in ("evaluation", "merged_model", "serving_adapter")} == {
            "FRESH"
        }
        assert {run["status"] for run in ui.runs()} == {"SUCCESS"}
