import json
import re

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from ruamel.yaml import YAML
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from lm_assets.errors import UserError
from lm_assets.models.export.one_rank import write_one_rank
from lm_assets.store.hashing import hash_file
from lm_assets_tests import tiny
from lm_assets_tests.project import ORDERS, path_without

pytestmark = [pytest.mark.usefixtures("in_process"), pytest.mark.filterwarnings("ignore")]

IDS = torch.arange(5, 45)[None]


@torch.no_grad()
def logits(folder, adapter=None):
    model = AutoModelForCausalLM.from_pretrained(folder)
    return (PeftModel.from_pretrained(model, adapter) if adapter else model).eval()(input_ids=IDS).logits


@pytest.mark.slow
@pytest.mark.parametrize(
    "adapter",
    [{}, {"type": "dora"}, {"init": "pissa"}, {"type": "rslora", "eva": {"alpha_scaling": "constant"}}],
    ids=str,
)
def test_merged_and_serving_forms_have_the_adapters_logits(project, adapter):
    merged = project.recipe(adapter=adapter).build(asset="merged_model")
    expected = logits(project.model, project.path / "outputs/default/lora_adapter")
    assert (expected - logits(project.model)).abs().max() > 0.1
    torch.testing.assert_close(logits(merged.path), expected, atol=2e-5, rtol=1e-5)
    assert merged.metrics["logit_drift"] < 1e-4
    if adapter.get("type") == "dora":
        with pytest.raises(UserError, match="has no `serving_adapter`"):
            project.build(asset="serving_adapter")
    else:
        served = project.build(asset="serving_adapter").path
        torch.testing.assert_close(logits(project.model, served), expected, atol=1e-5, rtol=1e-5)


def test_trained_head_of_a_tied_model_survives_merging(project):
    merged = (
        project.recipe(adapter={"also_train": ["embed_tokens", "lm_head"]}).build(asset="merged_model").path
    )
    weights = load_file(merged / "model.safetensors")
    assert not torch.equal(weights["lm_head.weight"], weights["model.embed_tokens.weight"])
    assert json.loads((merged / "config.json").read_text())["tie_word_embeddings"] is False
    expected = logits(project.model, project.path / "outputs/default/lora_adapter")
    torch.testing.assert_close(logits(merged), expected, atol=2e-5, rtol=1e-5)


def test_servers_that_ignore_patterns_compute_the_right_update(tmp_path):
    odd, usual = "model.layers.0.self_attn.q_proj", "model.layers.1.self_attn.q_proj"
    patterns = {"rank_pattern": {odd: 4}, "alpha_pattern": {odd: 32}}
    config = LoraConfig(r=8, lora_alpha=16, target_modules=["q_proj"], init_lora_weights=False, **patterns)
    get_peft_model(tiny.model("llama"), config).save_pretrained(tmp_path / "in")
    write_one_rank(tmp_path / "in", tmp_path)
    served = json.loads((tmp_path / "adapter_config.json").read_text())

    def factors(folder, layer):
        weights = load_file(folder / "adapter_model.safetensors")
        return [weights[f"base_model.model.{layer}.lora_{x}.weight"] for x in "BA"]

    for layer, scale in ((odd, 8), (usual, 2)):
        up, down = factors(tmp_path, layer)
        vllm, llama_cpp = served["lora_alpha"] / served["r"], served["lora_alpha"] / len(down)
        for rule in (vllm, llama_cpp):
            torch.testing.assert_close(
                rule * up @ down, scale * torch.matmul(*factors(tmp_path / "in", layer))
            )


def test_qlora_merges_into_the_rounded_base_and_reports_its_drift(project):
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    project.recipe(model={"quantize": "4bit"}, adapter={"init": "default", "rank": 4, "alpha": 8})
    merged, name = project.build(asset="merged_model"), "model.layers.1.mlp.down_proj"
    adapter = load_file(project.path / "outputs/default/lora_adapter/adapter_model.safetensors")
    update = 2 * torch.matmul(*(adapter[f"base_model.model.{name}.lora_{x}.weight"] for x in "BA"))
    exact = load_file(project.model / "model.safetensors")[f"{name}.weight"]
    expected = dequantize_4bit(*quantize_4bit(exact, quant_type="nf4")) + update
    torch.testing.assert_close(load_file(merged.path / "model.safetensors")[f"{name}.weight"], expected)
    assert 0 <= merged.metrics["logit_drift"] < 1e-3


def test_export_stops_at_the_templates_own_end_of_turn(project):
    project.write("data/a.jsonl", [{"prompt": order["prompt"], "completion": "GO"} for order in ORDERS[:20]])
    project.recipe(data={"template": "chatml"}, adapter={"also_train": ["lm_head"]}, train={"steps": 30})
    merged = project.build(asset="merged_model").path
    tokenizer = AutoTokenizer.from_pretrained(merged)
    assert (
        tokenizer.convert_tokens_to_ids("<|im_end|>") in GenerationConfig.from_pretrained(merged).eos_token_id
    )
    turn = [{"role": "user", "content": ORDERS[30]["prompt"]}]
    inputs = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_tensors="pt")
    written = AutoModelForCausalLM.from_pretrained(merged).generate(**inputs, max_new_tokens=20)
    assert tokenizer.decode(written[0, inputs["input_ids"].shape[1] :]) == "GO<|im_end|>"


def test_card_says_how_the_model_was_made_and_names_stay_text(project):
    path = project.write("data/a|<b>.jsonl", ORDERS[:20])
    result = project.recipe(adapter={"init": "default"}).build()
    card = (result.path / "README.md").read_text()
    tokens = sum(len(example["input_ids"]) for example in project.examples())
    assert f"| data/a\\|\\<b\\>.jsonl | train | {tokens:,} | {tokens:,} | {hash_file(path)} |" in card
    assert f"torch {torch.__version__}" in card
    assert "On the CPU" in card
    assert f"| train_loss | {result.metrics['train_loss']:.4f} |" in card
    resolved = re.search(r"```yaml\n(.*)```", card, re.S)[1]
    assert YAML().load(resolved)["train"]["schedule"] == "linear"


def test_missing_llama_cpp_is_explained_before_training(project, monkeypatch):
    monkeypatch.setenv("PATH", path_without("convert_hf_to_gguf.py"))
    with pytest.raises(UserError, match=r"conda install -c conda-forge llama\.cpp"):
        project.recipe().build(asset="gguf_model")
    assert not (project.path / ".lm_assets/results").exists()
