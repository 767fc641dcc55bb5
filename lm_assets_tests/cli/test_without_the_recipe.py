"""`resume` and `build REF/ASSET`, after the recipe or the data has changed or gone."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

from lm_assets.errors import UserError
from lm_assets.training.loop import Loop
from lm_assets_tests import tiny
from lm_assets_tests.exports import vocabularies
from lm_assets_tests.exports.conftest import converter_here  # noqa: F401
from lm_assets_tests.project import ORDERS, Project
from lm_assets_tests.releases.frozen import last_line, stopped_runs

pytestmark = [pytest.mark.usefixtures("in_process"), pytest.mark.filterwarnings("ignore")]

PROCESSOR = "preprocessor_config.json"
TRAIN = {"steps": 4, "checkpoint_every": 2}
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{{ m.content }}</s>{% endfor %}"
    "{{ 'assistant:' * add_generation_prompt }}"
)
RUNS = {
    "own template": {"data": {"template": "own.jinja", "system": "Be brief."}},
    "every weight, from random": {"adapter": None, "model": {"init": "random", "add_tokens": ["<go>"]}},
    "own reward": {
        "objective": {"type": "grpo", "rewards": ["own.py:long"], "generations": 2, "max_new_tokens": 4}
    },
    "a teacher": {"objective": {"type": "distill", "teacher": "model"}},
    "a file of EVA's components": {"adapter": {"eva": {"file": "a_svd.bin"}}},
    "a mixture of experts": {"kind": "qwen3_moe"},
    "every weight of a multimodal model": {"kind": "mistral3", "adapter": None},
    "a parent": {"model": {"name": None, "recipe": "parent"}},
    "a starting adapter": {"adapter": {"start_from": {"recipe": "parent"}}},
}


def self_contained(folder, kind="llama", **changes):
    project = Project(folder, "model")
    tiny.save(project.path / "model", kind)
    project.write("data/a.jsonl", ORDERS[:24])
    project.write("own.jinja", TEMPLATE)
    project.write("own.py", "def long(messages, answer, row):\n    return len(answer)\n")
    project.recipe("parent", train={"steps": 1})
    if "eva" in (changes.get("adapter") or {}):
        shutil.copy(project.build("parent").path / "eva_svd.bin", project.path / "a_svd.bin")
    return project.recipe("mine", **{"train": TRAIN} | changes)


def stop(project, monkeypatch):
    prepare = Loop.prepare

    def until_step_4(loop, step):
        if step == 4 and loop.train.steps == 4:
            raise UserError("The power went.")
        return prepare(loop, step)

    with monkeypatch.context() as patched, pytest.raises(UserError, match="power"):
        patched.setattr(Loop, "prepare", until_step_4)
        project.build("mine")
    return stopped_runs(project)["mine"]


def delete_all_but_the_store(project):
    for path in project.path.iterdir():
        if path.name not in (".lm_assets", "outputs", "dagster.yaml"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
def test_a_resumed_run_ends_as_an_unbroken_one_with_nothing_left_but_the_store(tmp_path, monkeypatch, name):
    unbroken = self_contained(tmp_path / "unbroken", **RUNS[name]).build("mine")
    run = stop(project := self_contained(tmp_path / "stopped", **RUNS[name]), monkeypatch)
    delete_all_but_the_store(project)
    project.command("gc", "--delete")
    built = last_line(project, "resume", run[:8])
    manifest = json.loads(Path(built["path"], "manifest.json").read_text())
    assert (built["fingerprint"], manifest["metrics"]["resumed_from_step"]) == (unbroken.fingerprint, 2)
    del manifest["files"]["README.md"]  # It gives the speed.
    assert manifest["files"].items() <= unbroken.manifest["files"].items()
    assert "nothing was trained" in project.command("resume", run)


def test_a_resumed_run_does_not_displace_a_later_model_of_its_recipe(tmp_path, monkeypatch):
    run = stop(project := self_contained(tmp_path), monkeypatch)
    assert "resume" not in project.to_build("mine")["lora_adapter"]
    project.recipe("mine", train={"steps": 1}).log.clear()
    advice = f"stopped at step 2, and `lm-assets resume {run[:12]}` finishes it"
    assert advice in project.to_build("mine")["lora_adapter"]
    later = project.build("mine")
    assert sum(advice in line for line in project.log) == 1
    assert f"lm-assets resume {run[:12]}" in project.command("status")
    assert last_line(project, "resume", run)["path"] == str(
        project.path / "outputs" / run[:12] / "lora_adapter"
    )
    assert project.manifest("lora_adapter", "mine")["fingerprint"] == later.fingerprint
    project.command("gc", "--delete")
    assert project.manifest("lora_adapter", run[:12])["fingerprint"] == run


def test_resume_refuses_what_names_no_run_and_a_key_that_would_change_the_weights(tmp_path, monkeypatch):
    run = stop(project := self_contained(tmp_path), monkeypatch)
    for start in ("mine", run[:3], "0" * 12):
        assert f"The stopped runs are: {run[:12]}." in project.command("resume", start, status=1)
    assert "train.steps: cannot be changed" in project.command(
        "resume", run, "--set", "train.steps=9", status=1
    )


def test_an_export_from_the_record_is_the_one_that_the_recipe_gives(tmp_path):
    kept, gone = (self_contained(tmp_path / name, merged={"dtype": "bf16"}) for name in ("kept", "gone"))
    expected = kept.build("mine", "merged_model")
    gone.build("mine")
    gone.command("tag", "mine", "prod")
    delete_all_but_the_store(gone)
    for ref in ("prod", "mine"):
        built = last_line(gone, "build", f"{ref}/merged_model")
        assert built["fingerprint"] == expected.fingerprint
    ours = load_file(Path(built["path"], "model.safetensors"))
    torch.testing.assert_close(ours, load_file(expected.path / "model.safetensors"), atol=0, rtol=0)
    wide = last_line(gone, "build", "prod/merged_model", "--set", "merged.dtype=fp32")
    assert {w.dtype for w in load_file(Path(wide["path"], "model.safetensors")).values()} == {torch.float32}
    assert "only its exports can be built" in gone.command("build", "prod/evaluation", status=1)


def test_an_export_under_a_fingerprint_is_not_listed_as_a_lost_recipe(tmp_path):
    model = (project := self_contained(tmp_path)).build("mine")
    delete_all_but_the_store(project)
    project.command("build", f"{model.fingerprint}/serving_adapter")
    assert [entry["recipe"] for entry in json.loads(project.command("status", "--json"))["assets"]] == [
        "mine"
    ]


def test_a_deleted_default_on_the_bundled_data_is_exported_and_not_replaced_by_the_built_in_recipe(project):
    model = project.recipe(train={"steps": 1}).build()
    (project.path / "recipes/default.yaml").unlink()
    last_line(project, "build", "default/serving_adapter")
    assert project.manifest("serving_adapter")["inputs"] == {"lora_adapter": model.fingerprint}


def without_records(project):
    """The store, as one from before runs kept a record."""
    for record in project.path.glob(".lm_assets/runs/*/record.json"):
        record.unlink()


def test_a_multimodal_model_without_a_record_or_a_recipe_is_never_exported_without_its_processor(tmp_path):
    project = self_contained(tmp_path / "project", "mistral3", adapter={"init": "default"})
    project.build("mine")
    without_records(project)
    shutil.rmtree(project.path / "recipes")
    (base := project.path / "model").rename(aside := tmp_path / "aside")
    assert "Put its recipe back" in project.command("build", "mine/merged_model", status=1)
    aside.rename(base)
    exported = Path(last_line(project, "build", "mine/merged_model")["path"])
    assert (exported / PROCESSOR).read_bytes() == (base / PROCESSOR).read_bytes()


def test_a_run_without_a_record_or_a_recipe_finds_its_tokenizer_in_the_project(tmp_path, monkeypatch):
    project = self_contained(tmp_path, model={"tokenizer": "other"})
    tiny.tokenizer(adds_bos=True).save_pretrained(project.path / "other")
    run = stop(project, monkeypatch)
    without_records(project)
    (project.path / f".lm_assets/runs/{run}/identity.json").write_text(
        json.dumps(project.graph("mine").node("lora_adapter").identity)
    )
    shutil.rmtree(project.path / "recipes")
    tokenizer = AutoTokenizer.from_pretrained(last_line(project, "resume", run)["path"])
    assert tokenizer.encode("a")[0] == tokenizer.bos_token_id


@pytest.mark.slow
def test_gguf_from_the_record_is_the_one_that_the_recipe_gives(tmp_path, converter_here):  # noqa: F811
    kept, gone = (self_contained(tmp_path / name, **RUNS["own template"]) for name in ("kept", "gone"))
    for project in (kept, gone):  # llama.cpp takes only the tokenizers that it knows.
        (tokenizer := vocabularies.pieces("llama")).save_pretrained(project.path / "model")
        tiny.model("llama", vocab_size=len(tokenizer)).save_pretrained(project.path / "model")
    expected = kept.build("mine", "gguf_model")
    gone.build("mine")
    delete_all_but_the_store(gone)
    built = last_line(gone, "build", "mine/gguf_model")
    assert built["fingerprint"] == expected.fingerprint
    for name in ("model.gguf", "Modelfile"):
        assert Path(built["path"], name).read_bytes() == (expected.path / name).read_bytes()


def test_thresholds_hold_a_model_back_after_its_recipe_has_gone(tmp_path):
    project = self_contained(tmp_path, data={"validation": 4}, evaluation=[{"at_most": 0.1}])
    project.build("mine")
    (recipe := project.path / "recipes/mine.yaml").rename(aside := tmp_path / "aside")
    assert "no stored evaluation" in project.command("build", "mine/merged_model", status=1)
    aside.rename(recipe)
    project.build("mine", "evaluation")
    recipe.unlink()
    assert "held back by its thresholds" in project.command("build", "mine/merged_model", status=1)


def test_a_record_holds_no_secret_of_a_server(project):
    judge = {
        "url": "http://me:hunter2@127.0.0.1:9/v1?key=hunter2",
        "name": "j",
        "extra_body": {"a": "hunter2"},
    }
    project.recipe(train={"steps": 1}, evaluation=[{"metric": "judge", "judge": judge}]).build()
    (record,) = project.path.glob(".lm_assets/runs/*/record.json")
    assert "127.0.0.1:9" in record.read_text()
    assert "hunter2" not in record.read_text()
