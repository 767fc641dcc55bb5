"""What a model, a template, a name or a manifest from elsewhere cannot do."""

import json
from pathlib import Path

import pytest
import torch

from lm_assets.errors import UserError
from lm_assets.store.result import sound_manifest
from lm_assets_tests import tiny
from lm_assets_tests.project import ORDERS

pytestmark = [pytest.mark.usefixtures("in_process"), pytest.mark.filterwarnings("ignore")]

PLAIN = {"init": "default"}
CODE = """
from pathlib import Path
from transformers import LlamaConfig, LlamaForCausalLM
Path({marker!r}).touch()
class OwnConfig(LlamaConfig):
    model_type = "own_llama"
class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


class Touches:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return Path.touch, (self.marker,)


def test_a_models_code_runs_only_when_the_recipe_asks(project, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder, marker = tiny.save(tmp_path / "own"), tmp_path / "ran"
    (folder / "own.py").write_text(CODE.format(marker=str(marker)))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    config = json.loads((folder / "config.json").read_text()) | {
        "model_type": "own_llama",
        "auto_map": classes,
    }
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match=r"model\.trust_remote_code: true"):
        project.recipe(model={"name": str(folder)}, adapter=PLAIN).build()
    assert not marker.exists()
    project.recipe(model={"name": str(folder), "trust_remote_code": True}, adapter=PLAIN)
    assert (project.build(asset="merged_model").path / "own.py").exists()
    assert marker.exists()


def test_weights_and_svd_files_are_not_unpickled(project, tmp_path):
    folder, marker = tiny.save(tmp_path / "pickled"), tmp_path / "ran"
    (folder / "model.safetensors").unlink()
    torch.save({"weight": Touches(marker)}, folder / "pytorch_model.bin")
    with pytest.raises(UserError, match="cannot be loaded"):
        project.recipe(model={"name": str(folder)}, adapter=PLAIN).build()
    with pytest.raises(UserError, match="not a saved dictionary of tensors"):
        project.recipe(adapter={"eva": {"file": str(folder / "pytorch_model.bin")}}).build()
    assert not marker.exists()


def test_chat_template_is_sandboxed(project):
    project.write("t.jinja", "{{ cycler.__init__.__globals__.os.getcwd() }}{{ messages[-1].content }}")
    with pytest.raises(UserError, match="unsafe"):
        project.recipe(data={"template": "t.jinja"}).examples()


def test_names_cannot_lead_out_of_the_store(project, tmp_path):
    (tmp_path / "..rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ORDERS[:9]))
    before = {*tmp_path.rglob("*")}
    data = {"sources": ["../..rows.jsonl"], "validation": 2}
    project.recipe(
        data=data, adapter=PLAIN, evaluation=[{"name": "../../../../../x"}], sweep={"hub.repo": ["a/.."]}
    )
    project.build(asset="evaluation")
    ours = [project.path / name for name in (".lm_assets", "outputs", "recipes")]
    assert all(any(map(path.is_relative_to, ours)) for path in {*tmp_path.rglob("*")} - before)
    assert (project.path / "outputs/default/evaluation/x.jsonl").exists()
    with pytest.raises(UserError, match="There is no recipes/"):
        project.build("../recipes/default")
    for name in ("../x", "/x", "a/../../x"):
        assert not sound_manifest({"fingerprint": "f", "files": {name: {}}}, "f")
    assert sound_manifest({"fingerprint": "f", "files": {"a/..x": {}}}, "f")
