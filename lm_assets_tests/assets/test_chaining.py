import json

import pytest

from lm_assets_tests import tiny
from lm_assets_tests.project import reload_plainly

pytestmark = [pytest.mark.usefixtures("in_process"), pytest.mark.filterwarnings("ignore")]


def after(parent):
    return {"name": None, "recipe": parent}


def test_pretrain_continue_then_adapt(project):
    scratch = {
        "init": "random",
        "config": tiny.CONFIGS["llama"] | {"model_type": "shared_llama"},
        "add_tokens": ["GO |"],
    }
    project.recipe("first", model=scratch, adapter=None)
    project.recipe("second", model=after("first"), adapter=None)
    project.recipe(model=after("second"))
    assert {"first/trained_model", "second/merged_model", "lora_adapter"} <= project.to_build().keys()

    last = project.build().metrics
    first, second = (project.manifest("trained_model", name)["metrics"] for name in ("first", "second"))
    assert second["base_val_loss"] == pytest.approx(first["val_loss"], abs=1e-5)
    assert last["base_val_loss"] == pytest.approx(second["val_loss"], abs=1e-5)
    assert last["val_loss"] < second["val_loss"] < first["val_loss"]

    project.recipe("second", model=after("first"), adapter=None, train={"seed": 1})
    assert not any("first/" in name or "[" in name for name in project.to_build())
    assert "lora_adapter" in project.to_build()


@pytest.mark.slow
def test_merged_model_scores_as_the_adapter_did(project, tmp_path):
    cases = {
        "eva": {},
        "head": {"adapter": {"also_train": ["lm_head"]}},
        "tokens": {"model": {"add_tokens": ["GO |"]}},
        "qlora": {"model": {"quantize": "4bit"}},
    }
    requests = {}
    for name, changes in cases.items():
        folder = project.recipe(name, **changes).build(name, "merged_model").path
        held_out = [example for example in project.examples(name) if example["split"] == "validation"]
        requests[name] = {"folder": folder, "base": None, "quantized": False, "examples": held_out}
        assert json.loads((folder / "config.json").read_text())["tie_word_embeddings"] == (name != "head")
    for name, scores in reload_plainly(tmp_path, requests).items():
        assert scores["loss"] == pytest.approx(
            project.manifest("lora_adapter", name)["metrics"]["val_loss"], abs=1e-4
        ), name
