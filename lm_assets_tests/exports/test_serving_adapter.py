import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from lm_assets.errors import UserError
from lm_assets.models.export.published_names import published_names
from lm_assets_tests import tiny

pytestmark = [pytest.mark.usefixtures("in_process"), pytest.mark.filterwarnings("ignore")]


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


@pytest.mark.parametrize(("rank", "padded"), [(16, 16), (40, 64)])
def test_the_rank_is_padded_to_one_that_vllm_takes(project, rank, padded):
    project.recipe(adapter={"init": "default", "rank": rank}, train={"steps": 1})
    assert project.build(asset="serving_adapter").metrics["rank"] == padded


def test_a_bare_decoders_names_are_kept_and_a_layer_that_the_files_lack_is_refused(tmp_path):
    save_file({"h.0.attn.c_attn.weight": torch.zeros(1)}, tmp_path / "model.safetensors")
    layer = "transformer.h.0.attn.c_attn"
    assert published_names([layer], tmp_path) == {layer: layer}
    with pytest.raises(UserError, match=r"no layer like transformer\.h\.0\.attn\.q_proj"):
        published_names([layer, "transformer.h.0.attn.q_proj"], tmp_path)
