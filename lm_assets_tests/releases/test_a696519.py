"""A project that a696519 made, by `scripts/freeze_release.py`. Every later release must open it whole."""

import json
import tarfile
from contextlib import chdir
from pathlib import Path

import dagster as dg
import pytest
import torch
from safetensors.torch import load_file

from lm_assets import api
from lm_assets.defs.project import project_definitions
from lm_assets_tests.project import ORDERS, Project, losses

pytestmark = [pytest.mark.usefixtures("in_process"), pytest.mark.filterwarnings("ignore")]

FINGERPRINTS = {
    ("default", "base_weights"): "8056ad06adfc38b068329f794e692d61",
    ("default", "svd_checkpoint"): "69cb3c5e5245a699bb90b34b76a7c60a",
    ("default", "lora_adapter"): "692269d15de6e1aa90eeb1bf8fd4c14c",
    ("default", "evaluation"): "d60168ad507bd19b29d75ad32d55014d",
    ("default", "merged_model"): "173f4a94e6fb876d9432032a10dee89c",
    ("full", "trained_model"): "c7647ea82f14f7b7be8f96275d3029d2",
    ("chained", "base_weights"): "d184dbeb44d6772475d03fb7125ec3ce",
    ("chained", "lora_adapter"): "24cd4c7d467a3a96e09c4d313eb2cf26",
    ("stopped", "svd_checkpoint"): "e5e90744e11d33b34789c3e1a375d13d",
}
STOPPED = "305379c75f71b5ac70840d615de37f06"
DATA = ("raw_corpus", "packed_shards", "training_set", "questions")


@pytest.fixture
def frozen(tmp_path):
    project = Project(tmp_path / "project", tmp_path / "project/model")
    with tarfile.open(Path(__file__).with_name("a696519.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    return project


def costly(project):
    """What the last build made, apart from data."""
    return [label for label in project.built if label.partition("[")[0].rpartition("/")[2] not in DATA]


def test_it_passes_verify_trace_chat_compare_and_the_api_as_it_lies(frozen):
    assert "is whole" in frozen.command("verify")
    (model,) = json.loads(frozen.command("trace", "chained", "--json"))
    assert model["starts_from"]["fingerprint"] == FINGERPRINTS["default", "lora_adapter"]
    assert sum(b - a + 1 for file in model["files"] for a, b in file["trained_rows"]) == 8 * 4
    assert {model["recipe"] for model in json.loads(frozen.command("compare", "--json"))} == {
        *("default", "full", "chained")
    }
    for (recipe, asset), fingerprint in FINGERPRINTS.items():
        assert api.load(asset, recipe, frozen.path).fingerprint == fingerprint
    for recipe in ("default", "full"):
        assert frozen.command("chat", recipe, "--prompt", "A latte.", "--max-tokens", "4").strip()
        model, _ = api.load_model(recipe, frozen.path)
        assert hasattr(model, "peft_config") == (recipe == "default")


@pytest.mark.parametrize("records", [True, False], ids=["as it lies", "results alone"])
def test_building_it_trains_nothing_and_keeps_its_fingerprints(frozen, records):
    for path in [] if records else [*frozen.path.glob(".lm_assets/builds/*")]:
        path.unlink()
    for recipe in ("default", "full", "chained") if records else ():
        assert not {"lora_adapter", "trained_model", "svd_checkpoint"} & frozen.to_build(recipe).keys()
    for (recipe, asset), fingerprint in FINGERPRINTS.items():
        assert frozen.build(recipe, asset).fingerprint == fingerprint
        assert costly(frozen) == []
    frozen.command("gc", "--delete")
    for (recipe, asset), fingerprint in FINGERPRINTS.items():
        assert (frozen.build(recipe, asset).fingerprint, frozen.built) == (fingerprint, [])


def test_its_stopped_run_outlives_gc_and_ends_as_that_release_ended_it(frozen, tmp_path):
    (frozen.path / "recipes/stopped.yaml").rename(frozen.path / "stopped.yaml")
    assert f"unfinished run {STOPPED[:12]}" in frozen.command("gc", "--delete")
    (frozen.path / "stopped.yaml").rename(frozen.path / "recipes/renamed.yaml")
    result = frozen.build("renamed")
    assert (result.fingerprint, costly(frozen)) == (STOPPED, ["renamed/lora_adapter"])
    assert 10 <= result.metrics["resumed_from_step"] < 20
    # Another kind of CPU rounds otherwise.
    expected = json.loads((tmp_path / "finished/losses.json").read_text())
    assert losses(result)["train"] == pytest.approx(expected["train"], abs=1e-4)
    weights = [
        load_file(folder / "adapter_model.safetensors") for folder in (result.path, tmp_path / "finished")
    ]
    torch.testing.assert_close(*weights, atol=2e-5, rtol=0)


def test_its_models_are_found_after_harmless_changes_and_not_after_an_edit(frozen):
    recipe = json.loads((frozen.path / "recipes/default.yaml").read_text())
    recipe["data"]["allow_bad_rows"] = 0.01
    frozen.write("recipes/default.yaml", json.dumps(recipe))
    assert frozen.build().fingerprint == FINGERPRINTS["default", "lora_adapter"]
    frozen.write("data/orders/a.jsonl", [*ORDERS[:19], ORDERS[19] | {"completion": "GO"}])
    frozen.build()
    assert costly(frozen) == ["lora_adapter", "svd_checkpoint"]


def test_its_history_opens_and_takes_new_runs(frozen):
    with chdir(frozen.path), dg.DagsterInstance.from_config(".") as instance:
        assert sorted(run.status.value for run in instance.get_runs())[1:] == ["SUCCESS"] * 3
        job = project_definitions(frozen.path).get_repository_def().get_job("__ASSET_JOB")
        job.execute_in_process(instance=instance, asset_selection=[dg.AssetKey("lora_adapter")])
        events = instance.fetch_materializations(dg.AssetKey("lora_adapter"), limit=9).records
        versions = [event.asset_materialization.tags["dagster/data_version"] for event in events]
    assert len(versions) > 1
    assert set(versions) == {FINGERPRINTS["default", "lora_adapter"]}
