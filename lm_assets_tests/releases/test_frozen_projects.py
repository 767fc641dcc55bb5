"""Every later release must open whole what an earlier one stored."""

import json
from contextlib import chdir
from pathlib import Path

import dagster as dg
import pytest
import torch
from transformers import AutoModelForCausalLM

from lm_assets import api
from lm_assets.defs.project import project_definitions
from lm_assets_tests.project import ORDERS
from lm_assets_tests.releases.frozen import (
    assert_ends_as_released,
    delete_sources,
    last_line,
    models,
    stopped_runs,
    unpack,
)

pytestmark = [pytest.mark.usefixtures("in_process"), pytest.mark.filterwarnings("ignore")]

PROJECTS = ("a696519", "5b652e7_v1", "5b652e7_v2")
STOPPED = ("stopped", "stopped_dpo", "stopped_grpo")
COSTLY = ("svd_checkpoint", "reference_scores", "lora_adapter", "trained_model", "merged_model", "halving")


def costly(labels):
    return [label for label in labels if label.rpartition("/")[2] in COSTLY]


@pytest.mark.slow
@pytest.mark.parametrize("name", PROJECTS)
def test_each_model_is_verified_traced_tagged_answered_and_exported_without_its_recipe(tmp_path, name):
    delete_sources(project := unpack(name, tmp_path))
    assert "is whole" in project.command("verify")
    stored, ids = models(project), torch.tensor([[5, 6, 7, 8]])
    assert {entry["recipe"] for entry in json.loads(project.command("compare", "--json"))} == stored.keys()
    for recipe, fingerprint in stored.items():
        traced = json.loads(project.command("trace", fingerprint, "--json"))[0]
        assert any(file["trained_rows"] for file in traced["files"])
        project.command("tag", recipe, "probe")
        project.command("chat", "probe", "--prompt", "A latte.", "--max-tokens", "2")
        model, _ = api.load_model("probe", project.path)
        if hasattr(model, "peft_config"):
            exported = last_line(project, "build", "probe/merged_model")["path"]
            merged = AutoModelForCausalLM.from_pretrained(exported)
            torch.testing.assert_close(merged(ids).logits, model(ids).logits, atol=1e-4, rtol=0)
            assert "data/" in Path(exported, "README.md").read_text()
    served = last_line(project, "build", "default/serving_adapter")
    assert served["path"] == str(project.path / "outputs/default/serving_adapter")
    assert models(project) == stored


@pytest.mark.parametrize("name", PROJECTS[1:])
def test_its_tags_and_variant_stand(tmp_path, name):
    project = unpack(name, tmp_path)
    stored, tags = models(project), json.loads(project.command("tag", "--json"))
    assert {tag["tag"]: tag["fingerprint"] for tag in tags} == {
        "prod": stored["default"],
        "next": stored["grpo"],
    }
    project.command("gc", "--delete")
    assert "before runs kept each row's loss" in project.command("suspects", "prod", status=1)
    assert "data/" in project.command("why", "prod", "--prompt", "A latte.", "--answer", "latte")
    project.command("tag", "--rollback", "prod")
    assert api.load("trained_model", "prod", project.path).fingerprint == stored["full"]
    assert project.graph("default-rank2").recipe.adapter.rank == 2


@pytest.mark.slow
@pytest.mark.parametrize("name", PROJECTS)
def test_each_stopped_run_outlives_gc_and_its_sources_and_ends_as_its_release_ended_it(tmp_path, name):
    project = unpack(name, tmp_path)
    project.command("gc", "--delete")
    delete_sources(project)
    runs = stopped_runs(project)
    assert runs.keys() == ({"stopped"} if name == "a696519" else set(STOPPED))
    for recipe, fingerprint in runs.items():
        built = last_line(project, "resume", fingerprint[:6])
        assert (built["recipe"], built["fingerprint"]) == (recipe, fingerprint)
        assert project.manifest("lora_adapter", recipe)["metrics"]["resumed_from_step"] >= 10
        assert_ends_as_released(
            Path(built["path"]), tmp_path / "finished" / ("" if name == "a696519" else recipe)
        )
        assert json.loads(project.command("trace", recipe, "--json"))[0]["files"][0]["trained_rows"]


@pytest.mark.slow
def test_a_recipe_that_went_before_the_upgrade_is_needed_only_for_what_the_store_has_no_trace_of(tmp_path):
    project = unpack("5b652e7_v1", tmp_path)
    (recipes := project.path / "recipes").rename(tmp_path / "recipes")
    runs = stopped_runs(project)
    for recipe in ("stopped_dpo", "stopped_grpo"):
        assert_ends_as_released(
            Path(last_line(project, "resume", runs[recipe])["path"]), tmp_path / "finished" / recipe
        )
    # Its system message is known only by a hash.
    assert "Put its recipe back" in project.command("resume", runs["stopped"], status=1)
    (tmp_path / "recipes").rename(recipes)
    assert_ends_as_released(
        Path(last_line(project, "resume", runs["stopped"])["path"]), tmp_path / "finished/stopped"
    )


def test_a_version_2_project_trains_nothing_again_and_asks_its_teacher_nothing(tmp_path):
    project = unpack("5b652e7_v2", tmp_path)
    stored = models(project)
    for recipe in ("default", "full", "dpo", "grpo", "taught", "default-rank2"):
        assert costly(project.to_build(recipe)) == []
    project.build("race", "sweep")
    assert costly(project.built) == []
    for recipe, fingerprint in stored.items():
        assert (project.build(recipe).fingerprint, costly(project.built)) == (fingerprint, [])
    for recipe in STOPPED:
        result = project.build(recipe)
        assert (costly(project.built), result.metrics["resumed_from_step"] >= 10) == (
            [f"{recipe}/lora_adapter"],
            True,
        )
        assert_ends_as_released(result.path, tmp_path / "finished" / recipe)


@pytest.mark.parametrize("name", PROJECTS[:2])
def test_plan_names_the_defaults_that_changed_and_the_old_model_stays(tmp_path, name):
    project = unpack(name, tmp_path)
    old, reasons = models(project)["default"], project.to_build()
    assert 'the default of data.split_by changed from "row" to "prompt"' in reasons["training_set"]
    assert 'the default of train.schedule changed from "cosine" to "linear"' in reasons["lora_adapter"]
    assert 'the default of adapter.train_end_of_turn changed from false to "auto"' in reasons["lora_adapter"]
    assert project.build().fingerprint != old
    assert api.load("lora_adapter", old[:8], project.path).fingerprint == old
    assert last_line(project, "build", f"{old[:8]}/serving_adapter")["recipe"] == old[:12]


def test_plan_and_build_say_how_to_finish_a_run_that_was_stopped_under_the_old_defaults(tmp_path):
    project = unpack("5b652e7_v1", tmp_path)
    advice = f"`lm-assets resume {stopped_runs(project)['stopped'][:12]}` finishes it"
    assert advice in project.command("plan", "stopped")
    project.build("stopped")
    assert sum(advice in line for line in project.log) == 1


def test_an_edit_to_the_data_is_still_seen(tmp_path):
    project = unpack("5b652e7_v2", tmp_path)
    project.write("data/orders/a.jsonl", [row | {"completion": "GO"} for row in ORDERS[:20]])
    project.build()
    assert costly(project.built) == ["lora_adapter", "svd_checkpoint"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a696519", "5b652e7_v2"])
def test_its_history_opens_and_takes_new_runs(tmp_path, name):
    project = unpack(name, tmp_path)
    with chdir(project.path), dg.DagsterInstance.from_config(".") as instance:
        before = len(instance.get_runs())
        job = project_definitions(project.path).get_repository_def().get_job("__ASSET_JOB")
        job.execute_in_process(instance=instance, asset_selection=[dg.AssetKey("lora_adapter")])
        assert len(instance.get_runs()) == before + 1 > 4
        (event,) = instance.fetch_materializations(dg.AssetKey("lora_adapter"), limit=1).records
    assert event.asset_materialization.tags["dagster/data_version"] == models(project)["default"]
