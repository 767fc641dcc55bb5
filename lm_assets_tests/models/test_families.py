"""Every family that people fine-tune, through the whole pipeline, against plain transformers and peft."""

from copy import deepcopy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from transformers import AutoModelForImageTextToText, AutoTokenizer
from transformers.models.auto import modeling_auto as auto

from lm_assets.errors import UserError
from lm_assets.models.adapters.target_layers import target_layers
from lm_assets.models.adapters.trainable_targets import trainable_targets
from lm_assets.models.export.checkpoint import save_sharded
from lm_assets.models.families.configs import KNOWN_MODEL_TYPES, check_supported
from lm_assets.models.loading import load_plain, read_config
from lm_assets.models.network import Network
from lm_assets.recipe.schema import Adapter
from lm_assets.training.loop import Loop
from lm_assets_tests import tiny
from lm_assets_tests.family_check import load_plainly, small_recipe, stored_tensors, train_and_check

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("in_process"), pytest.mark.filterwarnings("ignore")]

DENSE = (
    "llama",
    "qwen2",
    "qwen3",
    "gemma2",
    "gemma3_text",
    "mistral",
    "phi3",
    "glm4",
    "granite",
    "olmo3",
    "smollm3",
)
SPARSE = ("qwen3_moe", "mixtral", "phimoe", "glm4_moe", "deepseek_v3", "olmoe")
PADDED = ("gpt_oss", "qwen3_next", "granitemoehybrid", "lfm2", "falcon_h1", "nemotron_h")
WRAPPED = {"gemma3": True, "gemma4": True, "mistral3": True, "llama4": False, "qwen3_5": False}
PROCESSOR = "preprocessor_config.json"
PLAIN = {"init": "default"}


def towers(tensors):
    return {
        key: value for key, value in tensors.items() if "language_model" not in key and "lm_head" not in key
    }


@pytest.mark.parametrize("kind", [*DENSE, *SPARSE, *PADDED, "gemma3n_text"])
def test_text_family(project, tmp_path, kind):
    found = train_and_check(project, base := tiny.save(tmp_path / "base", kind))
    assert found.packed == (kind not in PADDED)
    published, merged = stored_tensors(base), stored_tensors(found.merged.path)
    assert merged.keys() == published.keys()
    routed = [key for key, weight in published.items() if "experts." in key and weight.ndim > 1]
    # A tiny router may never choose some expert.
    assert (
        not routed or sum(not torch.equal(published[key], merged[key]) for key in routed) >= len(routed) / 2
    )


@pytest.mark.parametrize("kind", WRAPPED)
def test_wrapped_model_is_exported_whole(project, tmp_path, kind):
    found = train_and_check(project, base := tiny.save(tmp_path / "base", kind))
    assert found.packed == WRAPPED[kind]
    published, merged = stored_tensors(base), stored_tensors(found.merged.path)
    assert merged.keys() == published.keys()
    assert towers(published)
    torch.testing.assert_close(towers(merged), towers(published), rtol=0, atol=0)
    assert not any("vis" in key for key in stored_tensors(found.adapter.path))
    assert (found.merged.path / PROCESSOR).read_text() == (base / PROCESSOR).read_text()
    assert read_config(found.merged.path)["architectures"] == read_config(base)["architectures"]
    whole, ids = AutoModelForImageTextToText.from_pretrained(found.merged.path), torch.tensor([[5, 6, 7]])
    torch.testing.assert_close(
        whole(input_ids=ids).logits, load_plainly(found.merged.path)(input_ids=ids).logits
    )


@pytest.mark.parametrize("kind", ["gemma3", "qwen3_5"])
def test_training_every_weight_leaves_the_towers_and_the_drafting_layers(
    project, tmp_path, monkeypatch, kind
):
    published = stored_tensors(base := tiny.save(tmp_path / "base", kind))
    if kind == "qwen3_5":
        published["mtp.fc.weight"] = torch.ones(4, 4)
        save_file(published, base / "model.safetensors", metadata={"format": "pt"})
    result = small_recipe(project, base, adapter=None, train={"steps": 2, "weight_decay": 0.5}).build()
    trained = stored_tensors(result.path)
    assert trained.keys() == published.keys()
    assert {key for key in trained if torch.equal(trained[key], published[key])} == towers(published).keys()
    load_plainly(result.path)

    (base / "preprocessor_config.json").write_text('{"do_resize": false}')
    monkeypatch.setattr(Loop, "run", lambda _: pytest.fail("It was trained again."))
    assert (project.build().path / "preprocessor_config.json").read_text() == '{"do_resize": false}'


@pytest.mark.parametrize(("kind", "rebuilt"), [("llama", []), ("mistral3", ["merged_model"])])
def test_processor_files_are_in_no_trained_fingerprint(project, tmp_path, kind, rebuilt):
    small_recipe(project, base := tiny.save(tmp_path / "base", kind), adapter=PLAIN).build(
        asset="merged_model"
    )
    (base / "processor_config.json").write_text("{}")
    merged = project.build(asset="merged_model")
    assert project.built == rebuilt
    assert (merged.path / "processor_config.json").exists() == bool(rebuilt)


@pytest.mark.parametrize(
    ("kind", "layer"), [("jamba", "mamba.dt_proj"), ("gemma3n_text", "altup.correction_coefs")]
)
def test_target_whose_weight_is_read_directly_is_left_out_and_named(project, tmp_path, kind, layer):
    result = small_recipe(project, tiny.save(tmp_path / "base", kind), adapter=PLAIN).build()
    assert not any(name.endswith(layer) for name in result.metrics["ranks"])
    assert sum(layer in line and "no gradient" in line for line in project.log) == 1
    assert all(weight.any() for weight in stored_tensors(result.path).values())


def test_layers_that_peft_would_not_load_again_are_left_out():
    model = tiny.model("laguna")
    named = target_layers(model, Adapter())
    left_out = named.keys() - trainable_targets(Network(model, "fp32", 64, None), named, Adapter()).keys()
    assert left_out == {name for name in named if "shared_experts" in name} != set()


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_packing_does_not_depend_on_how_experts_round(precision):
    model = tiny.model("qwen3_moe")
    for seed in range(8):
        torch.manual_seed(seed)
        for parameter in (own := deepcopy(model)).parameters():
            parameter.data.add_(torch.randn_like(parameter), alpha=0.05)
        # As if the sums had been taken in another order.
        own.model.norm.register_forward_hook(lambda _, __, out: out + 1e-7 * torch.randn_like(out))
        assert Network(
            own.to(torch.bfloat16 if precision == "bf16" else torch.float32), precision, 64, None
        ).packed


def test_model_that_looks_ahead_is_refused():
    with pytest.raises(UserError, match="depend on what comes after"):
        Network(tiny.model("bert", is_decoder=False), "fp32", 64, None)


@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe"])
def test_default_targets_are_those_of_pefts_all_linear(project, tmp_path, kind):
    base = tiny.save(tmp_path / "base", kind)
    ours = small_recipe(project, base, adapter=PLAIN).build()
    get_peft_model(load_plainly(base), LoraConfig(r=16, target_modules="all-linear")).save_pretrained(
        tmp_path / "peft"
    )
    shapes = [
        {key: w.shape for key, w in stored_tensors(path).items()} for path in (ours.path, tmp_path / "peft")
    ]
    assert shapes[0] == shapes[1]
    small_recipe(project, base, adapter=PLAIN | {"targets": "all-linear"})
    assert project.build().fingerprint == ours.fingerprint


@pytest.mark.parametrize(
    ("choice", "kinds"),
    [
        ({"ignore": ("mlp",)}, {"q_proj", "k_proj", "v_proj", "o_proj"}),
        ({"ignore": ("self_attn", "gate")}, {"gate_up_proj", "down_proj"}),
        ({"targets": ("experts",)}, {"gate_up_proj", "down_proj"}),
        ({"targets": ("q_proj", "gate_proj", "up_proj")}, {"q_proj", "gate_up_proj"}),
        ({"targets": ("gate",)}, {"weight"}),
    ],
)
def test_names_choose_layers_modules_and_experts(choice, kinds):
    assert {
        name.rpartition(".")[2] for name in target_layers(tiny.model("mixtral"), Adapter(**choice))
    } == kinds


def test_an_ignored_module_gets_no_adapter(project, llama):
    result = small_recipe(project, llama, adapter={"ignore": "mlp"}).build()
    assert len(result.metrics["ranks"]) == 8
    assert all("self_attn" in key for key in stored_tensors(result.path))


def test_the_known_model_types_are_those_that_transformers_loads():
    known = set(KNOWN_MODEL_TYPES.read_text().split())
    assert {*DENSE, *SPARSE, *PADDED, *WRAPPED} <= known
    assert known <= {
        *auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        *auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    }


def test_a_model_type_that_only_a_later_transformers_knows_is_accepted(monkeypatch):
    with pytest.raises(UserError, match="no causal language model of that name"):
        check_supported({"model_type": "llama9"}, trusted=False)
    monkeypatch.setitem(auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, "llama9", "Llama9ForCausalLM")
    check_supported({"model_type": "llama9"}, trusted=False)


def test_wrapped_model_takes_new_tokens_is_scored_and_starts_another_recipe(project, tmp_path):
    model = {"name": str(tiny.save(tmp_path / "base", "qwen3_5")), "add_tokens": ["<tool>"]}
    small_recipe(project, None, model=model, adapter=PLAIN, data={"validation": 2})
    loss = project.build().metrics["val_loss"]
    project.recipe(
        "next",
        model={"name": None, "recipe": "default"},
        adapter=PLAIN,
        data={"validation": 2},
        train={"steps": 1},
    )
    assert project.build("next").metrics["base_val_loss"] == pytest.approx(loss, abs=1e-4)
    project.build("next", "evaluation")
    merged = project.build("next", "merged_model").path
    assert (merged / PROCESSOR).exists()
    whole = AutoModelForImageTextToText.from_pretrained(merged)
    token = AutoTokenizer.from_pretrained(merged).convert_tokens_to_ids("<tool>")
    assert whole(input_ids=torch.tensor([[token]])).logits.shape[-1] == token + 1 > tiny.VOCABULARY


@pytest.mark.parametrize("kind", ["gemma3", "qwen3_5", "mixtral"])
def test_gathered_weights_get_their_published_names(tmp_path, kind):
    base, folder = tiny.save(tmp_path / "base", kind), tmp_path / "saved"
    folder.mkdir()
    save_sharded(load_plain(base, torch.float32, trusted=False), base, folder, trusted=False)
    torch.testing.assert_close(stored_tensors(folder), stored_tensors(base), rtol=0, atol=0)
