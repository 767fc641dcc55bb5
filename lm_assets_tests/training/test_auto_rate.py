"""`learning_rate: auto`, and the other tuned defaults."""

import json
import math

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file

from lm_assets.data.dataset.index import Segment
from lm_assets.errors import UserError
from lm_assets.models.network import Network
from lm_assets.recipe.loader import PRESETS
from lm_assets.recipe.tuned_defaults import TUNED
from lm_assets.training.optim.adapter_steps import AdapterSteps
from lm_assets.training.optim.noise_tolerance import noise_tolerance
from lm_assets.worker.tasks import train as training
from lm_assets_tests import tiny
from lm_assets_tests.project import Project, losses, merged
from lm_assets_tests.training.test_loop import stop_at

pytestmark = pytest.mark.usefixtures("in_process")

AUTO = {"learning_rate": "auto"}


def weights(result):
    return (result.path / "adapter_model.safetensors").read_bytes()


def test_noise_of_the_tolerated_size_moves_a_confident_model_by_two_nats():
    torch.manual_seed(0)
    base = tiny.model("llama", tie_word_embeddings=False)
    base.lm_head.weight.data *= 30
    model = get_peft_model(base, LoraConfig(r=8, target_modules="all-linear")).eval()
    ids = torch.randint(tiny.VOCABULARY, (1, 150))
    before = {name: own.clone() for name, own in model.state_dict().items()}
    network, steps = Network(base, "fp32", 256, None), AdapterSteps(base, 1, {})
    size = noise_tolerance(network, steps, [Segment(ids[0].numpy(), torch.zeros(150).bool().numpy())])
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    with network.unpacked(), torch.no_grad():
        clean = model(ids).logits[0].log_softmax(1)
        for own in model.parameters():
            own += size * torch.randn_like(own) * own.requires_grad
        moved = (clean.exp() * (clean - model(ids).logits[0].log_softmax(1))).sum(1).mean()
    assert moved == pytest.approx(2, rel=0.3)


def test_the_rate_is_shown_and_typing_it_in_gives_the_same_weights(project):
    project.recipe(train=AUTO)
    assert "for choosing the rate" in project.command("plan")
    chosen = project.build()
    rate = chosen.metrics["learning_rate"]
    assert f"`auto` chose a learning rate of {rate:g}." in project.log
    assert f"| learning_rate | {rate:g} |" in (chosen.path / "README.md").read_text().replace("\\", "")
    assert chosen.metrics["val_loss"] < chosen.metrics["base_val_loss"] - 0.1
    typed = project.recipe(train={"learning_rate": rate}).build()
    assert weights(typed) == weights(chosen)
    assert "learning_rate" not in typed.metrics


def test_a_resumed_run_keeps_its_rate_and_ends_as_an_unbroken_one(project, tmp_path, monkeypatch):
    settings = {"adapter": {"lora_plus": 2}, "train": AUTO | {"checkpoint_every": 2}}
    unbroken = Project(tmp_path / "unbroken", project.model).recipe(**settings).build()
    stop_at(monkeypatch, 4)
    with pytest.raises(KeyboardInterrupt):
        project.recipe(**settings).build()
    monkeypatch.setattr(training, "choose_rate", lambda *_: pytest.fail("The rate was chosen again."))
    resumed = project.build()
    assert resumed.metrics["resumed_from_step"] == 4
    assert weights(resumed) == weights(unbroken)


def test_with_wsd_a_longer_run_has_the_same_rate_and_carries_on(project, tmp_path):
    train = AUTO | {"schedule": "wsd", "warmup": 2, "decay": 2, "batch_size": 1}
    project.recipe(train=train).build()
    longer = project.recipe(train=train | {"steps": 12}).build()
    unbroken = Project(tmp_path / "unbroken", project.model).recipe(train=train | {"steps": 12})
    assert longer.metrics["resumed_from_step"] == 6
    assert weights(longer) == weights(unbroken.build())


def test_a_larger_alpha_a_faster_b_a_longer_run_and_dpo_each_get_a_lower_rate(project):
    def rate(adapter=None, train=None, **others):
        train = AUTO | {"steps": 3, "batch_size": 1, "stop_at_step": 1} | (train or {})
        project.recipe(adapter={"init": "default"} | (adapter or {}), train=train, **others)
        return project.build().metrics["learning_rate"]

    usual = rate()
    assert rate({"alpha": 256}) < usual / 3
    assert rate({"lora_plus": 16}) < usual / 3
    assert rate(train={"steps": 48}) == pytest.approx(usual / 2, rel=0.1)
    assert rate(objective={"type": "dpo"}, data={"sources": ["bundled:order_pairs.jsonl"]}) < usual / 15


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        *({"adapter": {"type": kind}} for kind in ("dora", "adalora")),
        {"adapter": {"init": "pissa"}},
        {"adapter": {"start_from": {"recipe": "first"}}},
        {"model": {"quantize": "4bit"}},
        {"model": {"name": "mixtral"}},
        *({"train": {"precision": precision}} for precision in ("bf16", "fp16")),
        *({"train": {"optimizer": optimizer}} for optimizer in ("muon", "adamw_8bit")),
    ],
    ids=str,
)
def test_every_kind_of_adapter_run_learns_at_its_rate(project, changes):
    project.recipe("first", train={"steps": 1})
    tiny.save(project.path / "mixtral", "mixtral")
    metrics = project.recipe(**merged({"train": AUTO}, changes)).build().metrics
    assert metrics["val_loss"] < metrics["base_val_loss"] - 0.01


def test_full_training_goes_by_the_size_of_the_weights_or_from_scratch_by_the_width(project):
    matrices = [own for own in load_file(project.model / "model.safetensors").values() if own.ndim > 1]
    size = torch.stack([own.square().mean().sqrt() for own in matrices]).median()
    tuned = project.recipe(adapter=None, train=AUTO).build()
    assert tuned.metrics["learning_rate"] == pytest.approx(float(size) / 640, rel=0.05)
    wide = {"init": "random", "config": {"hidden_size": 1024, "num_hidden_layers": 1}}
    scratch = project.recipe(adapter=None, model=wide, train=AUTO | {"steps": 1}).build()
    assert scratch.metrics["learning_rate"] == 3e-3 / 4
    assert all(map(math.isfinite, losses(scratch)["train"]))


@pytest.mark.parametrize(
    ("changes", "fault"),
    [
        ({"train": {"learning_rate": 0}}, "learning_rate: must be above 0, or `auto`"),
        ({"train": {"learning_rate": "fast"}}, "The choices are auto, or a number"),
        ({"train": AUTO | {"optimizer": "galore"}, "adapter": None}, "no rule for GaLore"),
        ({"train": AUTO | {"min_learning_rate": 0.9}}, "is above the rate that `auto` chose"),
    ],
)
def test_a_rate_that_cannot_work_is_refused(project, changes, fault):
    with pytest.raises(UserError, match=fault):
        project.recipe(**changes).build()


def loaded(project, **values):
    least = {"model": {"name": "m"}, "data": {"sources": ["a"]}}
    project.write("recipes/mine.yaml", json.dumps(least | values))
    return project.graph("mine").recipe


def test_the_tuned_defaults_are_for_supervised_adapters_and_give_way_to_any_key(project):
    tuned = loaded(project)
    assert (tuned.train.learning_rate, tuned.train.betas[0]) == ("auto", 0.6)
    assert tuned.adapter.eva.precondition
    assert loaded(project, train={"learning_rate": " Auto"}) == tuned
    for values, rate in (({"adapter": None}, 5e-5), ({"objective": {"type": "dpo"}}, 2e-5)):
        train = loaded(project, **values).train
        assert (train.learning_rate, train.betas, train.schedule) == (rate, (0.9, 0.999), "cosine")
    for adapter in ({"init": "pissa"}, {"eva": {"whiten": True}}, {"eva": {"precondition": False}}):
        assert not loaded(project, adapter=adapter).adapter.eva.precondition
    assert loaded(project, extends="default").train.learning_rate == "auto"


@pytest.mark.parametrize("preset", sorted(path.stem for path in PRESETS.glob("*.yaml")))
def test_a_preset_takes_none_of_the_tuned_defaults(project, preset, monkeypatch):
    usual = loaded(project, extends=preset)
    others = {"learning_rate": 0.5, "schedule": "constant", "warmup": 0.5, "betas": (0.5, 0.5)}
    assert others.keys() == TUNED["Train"].keys()
    monkeypatch.setitem(TUNED, "Train", others)
    monkeypatch.setitem(TUNED, "Eva", {"precondition": False, "tokens": 500})
    assert loaded(project, extends=preset) == usual
    assert loaded(project).train.learning_rate == 0.5
