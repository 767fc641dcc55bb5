import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from lm_assets.errors import UserError
from lm_assets.models.export import one_rank
from lm_assets.models.export.published_names import published_names
from lm_assets_tests import tiny

pytestmark = [pytest.mark.usefixtures("in_process"), pytest.mark.filterwarnings("ignore")]

MAX_LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)


def served(project, kind, **adapter):
    """The base, the result, and what merging adds to each weight of the base's files."""
    base = tiny.save(project.path / kind, kind)
    project.recipe(kind, model={"name": kind}, adapter=adapter, train={"steps": 2}, data={"validation": 0})
    result, merged = (project.build(kind, asset) for asset in ("serving_adapter", "merged_model"))
    before, after = (load_file(folder / "model.safetensors") for folder in (base, merged.path))
    return base, result, {key: after[key] - own for key, own in before.items() if not own.equal(after[key])}


@pytest.mark.parametrize(
    ("kind", "stack"),
    [("qwen3_5", "model.language_model.layers."), ("gemma3", "language_model.model.layers.")],
)
def test_keys_follow_the_published_checkpoint(project, kind, stack):
    _, result, expected = served(project, kind, init="default", rank=24)
    config, tensors = (
        json.loads((result.path / "adapter_config.json").read_text()),
        load_file(result.path / "adapter_model.safetensors"),
    )
    updates = {
        key.removeprefix("base_model.model.").replace(".lora_A", ""): tensors[key.replace("_A", "_B")] @ down
        for key, down in tensors.items()
        if "lora_A" in key
    }
    assert updates and all(key.startswith(stack) for key in updates)
    torch.testing.assert_close(updates, expected, atol=1e-6, rtol=0)
    assert {f"{name}.weight" for name in config["target_modules"]} == updates.keys()
    assert result.metrics["rank"] == config["r"] == config["lora_alpha"] == 32


@pytest.mark.skipif(not shutil.which("vllm"), reason="put the bin folder of vLLM's environment last on PATH")
def test_vllms_own_loader_gives_each_layer_the_update_of_merging(project, tmp_path):
    plain = {"init": "default"}
    adapters = {
        "llama": {"rank": 12},
        "qwen3": {"init": "pissa", "type": "rslora"},
        "qwen3_moe": plain | {"ignore": ["experts", "gate"]},
        "llama4": plain | {"targets": ["self_attn"]},
        **dict.fromkeys(("qwen3_5", "gemma3", "mistral3"), plain | {"rank": 24}),
    }
    built = {kind: served(project, kind, **adapter) for kind, adapter in adapters.items()}
    asked = [(base, own.path, own.metrics["rank"], tmp_path / kind) for kind, (base, own, _) in built.items()]
    quiet = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1"}
    python, script = Path(shutil.which("vllm")).with_name("python"), Path(__file__).with_name("vllm_load.py")
    subprocess.run([python, "-P", script, json.dumps(asked, default=str)], env=os.environ | quiet, check=True)
    for kind, (*_, expected) in built.items():
        assert expected
        torch.testing.assert_close(load_file(tmp_path / kind), expected, atol=1e-5, rtol=0)


def test_experts_are_refused_with_a_way_that_works(project):
    with pytest.raises(
        UserError, match=r"Serve `merged_model`, or train with `adapter.ignore: \[experts, gate\]`"
    ):
        served(project, "qwen3_moe", init="default")
    _, result, expected = served(project, "qwen3_moe", init="default", ignore=["experts", "gate"])
    assert result.metrics["layers"] == len(expected) > 0


def test_trained_token_rows_are_refused(project):
    project.recipe(adapter={"init": "default", "train_end_of_turn": True}, train={"steps": 1})
    with pytest.raises(UserError, match=r"trained token rows.*`adapter.train_end_of_turn: false`"):
        project.build(asset="serving_adapter")


@pytest.mark.parametrize(("rank", "rebuilt"), [(16, False), (40, True)])
def test_only_an_export_whose_rank_vllm_refuses_is_built_again(project, monkeypatch, rank, rebuilt):
    project.recipe(adapter={"init": "default", "rank": rank}, train={"steps": 1})
    with monkeypatch.context() as as_released:
        as_released.setattr(one_rank, "VLLM_RANKS", range(8, 512, 8))
        old = project.build(asset="serving_adapter")
    new = project.build(asset="serving_adapter")
    assert (old.metrics["rank"], new.fingerprint != old.fingerprint) == (rank, rebuilt)
    assert new.metrics["rank"] in MAX_LORA_RANKS
    assert (project.build(asset="serving_adapter").fingerprint, project.built) == (new.fingerprint, [])


def test_a_bare_decoders_names_are_kept_and_a_layer_that_the_files_lack_is_refused(tmp_path):
    save_file({"h.0.attn.c_attn.weight": torch.zeros(1)}, tmp_path / "model.safetensors")
    layer = "transformer.h.0.attn.c_attn"
    assert published_names([layer], tmp_path) == {layer: layer}
    with pytest.raises(UserError, match=r"no layer like transformer\.h\.0\.attn\.q_proj"):
        published_names([layer, "transformer.h.0.attn.q_proj"], tmp_path)
