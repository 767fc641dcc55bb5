import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from lm_assets.models.costs import Shape, memory_bytes
from lm_assets.recipe.schema import Adapter, Train
from lm_assets.reports import estimate


@pytest.mark.parametrize("kind", ["llama", "mistral", "qwen3", "gemma2", "gpt2", "gpt_neox", "bloom"])
def test_parameters_are_those_that_transformers_makes(kind):
    config = AutoConfig.for_model(kind)
    with torch.device("meta"):
        made = AutoModelForCausalLM.from_config(config).num_parameters()
    assert Shape.of(config.to_dict()).parameters == pytest.approx(made, rel=0.01)


@pytest.mark.parametrize("kind", ["mixtral", "qwen2_moe", "qwen3_moe", "gpt_oss", "deepseek_v3", "glm4_moe"])
def test_experts_are_counted_as_transformers_makes_them(kind):
    config = AutoConfig.for_model(kind, num_hidden_layers=6, layer_types=None)
    with torch.device("meta"):
        made = AutoModelForCausalLM.from_config(config)
    stacked = sum(p.numel() for p in made.parameters() if p.ndim == 3)
    shape = Shape.of(config.to_dict())
    assert shape.parameters == pytest.approx(made.num_parameters(), rel=0.01)
    assert shape.in_experts == stacked
    idle = stacked * (1 - config.num_experts_per_tok / shape.experts[0].held * len(_stacks(made)))
    assert shape.in_blocks - shape.active == pytest.approx(idle)


def _stacks(model):
    return [name for name, _ in model.named_parameters() if name.endswith("experts.down_proj")]


def test_memory_holds_every_expert_and_4_bits_do_not_shrink_them():
    shape, train = Shape.of(AutoConfig.for_model("mixtral").to_dict()), Train(precision="bf16")

    def gb(adapter, quantized=False, train=train):
        return memory_bytes(shape, train, adapter, quantized, 512, 512, gpu=True) / 1e9

    frozen, experts = gb(Adapter(ignore=("experts",))), 2 * 32 * 8 * 3 * 4096 * 14336 / 1e9
    assert 2 * 46.7 < frozen < 2 * 46.7 + 10
    assert gb(Adapter(ignore=("experts",)), quantized=True) > experts
    assert gb(Adapter()) > frozen + experts
    assert gb(Adapter(), train=Train(precision="bf16", gradient_checkpointing=True)) < frozen + experts / 8


def test_estimate_gives_the_steps_and_tokens_of_the_run(project, in_process):
    project.recipe(adapter={"init": "default"}, train={"steps": None, "epochs": 1, "batch_size": 64})
    before = json.loads(project.command("plan", "--estimate", "--json"))
    assert (before["counted"], before["steps"], before["fits"]) == (False, None, True)
    assert not (project.path / ".lm_assets/results").exists()
    project.build(asset="training_set")
    text, metrics = project.command("plan"), project.build().metrics
    assert f"Training takes {metrics['steps']} steps, about {metrics['tokens']:,} tokens" in text
    assert "Warning" not in text
    assert "Training takes" not in project.command("plan")


def test_plan_warns_of_a_model_that_will_not_fit(project, monkeypatch):
    monkeypatch.setattr(estimate, "_memory", lambda: 24e9)
    monkeypatch.setattr(estimate, "may_have_gpu", lambda: False)
    config = {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32, "head_dim": 128}
    config |= {"num_attention_heads": 32, "num_key_value_heads": 32}
    project.recipe(model={"init": "random", "config": config}, adapter=None)
    assert "will not fit in this device's 24.0 GB" in project.command("plan")
    weights_gradients_and_moments = 16 * 32 * (4 * 4096**2 + 3 * 4096 * 11008) / 1e9
    found = json.loads(project.command("plan", "--estimate", "--json"))["memory_gb"]
    assert weights_gradients_and_moments < found < 1.5 * weights_gradients_and_moments


def test_time_counts_a_shared_prefix_once(project, monkeypatch):
    monkeypatch.setattr(estimate, "_cpu_rate", lambda _: 1e9)
    rules, seconds = "Read the order, and say how many cups it asks for. " * 4, []
    for prompt in (rules + "{} teas", "{} teas " + rules):
        project.write(
            "data/rows.jsonl", [{"prompt": prompt.format(n), "completion": "ok"} for n in range(16)]
        )
        project.recipe(train={"batch_size": 16}).build(asset="training_set")
        seconds.append(estimate.estimate(project.graph()).parts["steps"])
    assert seconds[0] < seconds[1] / 3
