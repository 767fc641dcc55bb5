"""A mixture of experts under each kind of adapter, and its routers' loss."""

from copy import deepcopy

import numpy as np
import pytest
from peft import PeftModel

from lm_assets.data.dataset.index import Segment
from lm_assets.models.network import Network
from lm_assets.models.router_loss import RouterLoss
from lm_assets.training.step import Step, add_gradients
from lm_assets_tests import tiny
from lm_assets_tests.family_check import assert_close, load_plainly, plain_loss, small_recipe, stored_tensors
from lm_assets_tests.models.test_packed_forward import segments
from lm_assets_tests.project import Project, losses

pytestmark = [pytest.mark.usefixtures("in_process"), pytest.mark.filterwarnings("ignore")]

PLAIN = {"init": "default"}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("experts"), "qwen3_moe", num_hidden_layers=2)


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize(("budget", "scale"), [(500, 1.0), (30, 1.0), (30, 1024.0)])
def test_router_loss_is_that_of_the_whole_step(kind, budget, scale):
    plain, examples = tiny.model(kind, "eager"), segments((23, 9), (5, 1), (30, 20), (12, 12))
    network = Network(model := deepcopy(plain), "fp32", 64, budget)
    network.router_loss = RouterLoss(0.5, top_k=2)
    if budget == 30:
        network.memory.follow(None, True, print)
    model.train()
    loss = add_gradients(network, Step.of(network, examples), 0, loss_scale=scale)
    assert loss.item() == pytest.approx(plain_loss(plain, examples, router_weight=0.5), abs=1e-5)
    for (name, ours), theirs in zip(model.named_parameters(), plain.parameters(), strict=True):
        assert_close(ours.grad / scale, theirs.grad, name)


def test_router_loss_is_on_by_default_and_unused_by_a_dense_model(project, base, llama):
    without = {"name": str(base), "router_loss": 0}
    first = small_recipe(project, base, model=without, adapter=PLAIN).build()
    second = small_recipe(project, base, adapter=PLAIN).build()
    assert "router_loss" not in first.metrics
    assert second.metrics["router_loss"] == pytest.approx(2, rel=0.5)  # When balanced, the experts per token.
    assert losses(first)["train"][0] == losses(second)["train"][0]
    assert losses(first)["train"][-1] != losses(second)["train"][-1]
    dense = small_recipe(project, llama, model={"router_loss": 0.1}, adapter=PLAIN).build()
    assert any("model.router_loss is unused" in line for line in project.log)
    assert small_recipe(project, llama, adapter=PLAIN).build().fingerprint == dense.fingerprint


@pytest.mark.parametrize(
    ("changes", "adapted"),
    [
        ({"adapter": {"init": "pissa", "rank": 4, "dropout": 0.1}}, True),
        ({"adapter": {"init": "olora", "rank": 4, "type": "rslora"}}, True),
        ({"adapter": PLAIN | {"targets": "experts"}}, True),
        ({"adapter": PLAIN | {"type": "dora"}}, False),
        ({"train": {"precision": "bf16"}}, True),
    ],
    ids=["pissa", "olora", "only", "dora", "bf16"],
)
def test_other_methods_adapt_the_experts_or_say_not(project, base, changes, adapted):
    train = {"steps": 3} | changes.get("train", {})
    result = small_recipe(project, base, **changes | {"train": train}, data={"validation": 2}).build()
    tensors = stored_tensors(result.path)
    assert any("experts" in key and "lora_B" in key and w.any() for key, w in tensors.items()) == adapted
    assert ("adapter on the experts" in result.metrics["fallbacks"]) != adapted
    held_out = [row for row in project.examples() if row["split"] == "validation"]
    examples = [segment_of(row) for row in held_out]
    merged = load_plainly(project.build(asset="merged_model").path)
    tolerance = 0.05 if "precision" in train else 1e-4
    assert plain_loss(merged, examples) == pytest.approx(result.metrics["val_loss"], abs=tolerance)
    reloaded = PeftModel.from_pretrained(load_plainly(base), result.path, is_trainable=True).eval()
    assert plain_loss(reloaded, examples) == pytest.approx(result.metrics["val_loss"], abs=tolerance)


def segment_of(row):
    return Segment(np.array(row["input_ids"]), np.array(row["loss_mask"], bool))


@pytest.mark.slow
def test_two_sharded_processes_train_as_one_does(tmp_path, monkeypatch):
    """The routers' shares are summed over both, and the model is a wrapped one."""
    base, results = tiny.save(tmp_path / "base", "qwen3_vl_moe"), []
    for spread in ({}, {"processes": 2, "sharding": "fsdp", "micro_batch_tokens": 40}):
        if spread:
            monkeypatch.undo()
        model, train = {"name": str(base), "router_loss": 1.0}, {"steps": 3, "batch_size": 5} | spread
        project = Project(tmp_path / f"project{len(results)}", base)
        results.append(small_recipe(project, base, model=model, adapter=PLAIN, train=train).build())
    one, two = results
    assert two.metrics["processes"] == 2
    assert two.metrics["router_loss"] == pytest.approx(one.metrics["router_loss"], abs=1e-4)
    assert losses(two)["train"] == pytest.approx(losses(one)["train"], abs=1e-4)
