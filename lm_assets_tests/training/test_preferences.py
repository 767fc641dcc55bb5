"""The objectives that learn from pairs and thumbs, against TRL's trainers and against arithmetic."""

import json
import math

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, inject_adapter_in_model
from safetensors.torch import load_file
from torch.nn.functional import logsigmoid
from transformers import AutoModelForCausalLM, AutoTokenizer

from lm_assets.backends.local import LocalBackend
from lm_assets.data.readers.finding import SAMPLES
from lm_assets.errors import UserError
from lm_assets.models.losses import cross_entropy as loss
from lm_assets.recipe.schema import Objective
from lm_assets.training import loop
from lm_assets.training.objectives.preference_losses import Answers, orpo
from lm_assets_tests import tiny
from lm_assets_tests.project import Project, json_lines, losses, merged, run_here
from lm_assets_tests.training.test_loop import PLAIN, stop_at

pytestmark = pytest.mark.filterwarnings("ignore")

PAIRS = json_lines(SAMPLES / "order_pairs.jsonl")
THUMBS = [
    {"prompt": pair["prompt"], "completion": pair["chosen" if at % 3 else "rejected"], "label": bool(at % 3)}
    for at, pair in enumerate(PAIRS)
]
TYPES = ["dpo", "ipo", "simpo", "orpo", "kto"]
# TRL trains all that follows a prompt, so here a reply ends the text.
TEMPLATE = (
    "<s>{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def preferring(project, kind, name="default", rows=24, **changes):
    project.write("data/rows.jsonl", (THUMBS if kind == "kto" else PAIRS)[:rows])
    usual = {
        "objective": {"type": kind},
        "adapter": PLAIN,
        "data": {"validation": 4},
        "train": {"steps": 4, "learning_rate": 1e-3},
    }
    return project.recipe(name, **merged(usual, changes))


def weights(result):
    (path,) = result.path.glob("*.safetensors")
    return load_file(path)


@pytest.fixture(scope="module")
def chatty(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("chatty"), template=TEMPLATE)


def trl_trainer(kind, model, base, rows, folder):
    from trl import DPOConfig, DPOTrainer, KTOConfig, KTOTrainer
    from trl.experimental.cpo import CPOConfig, CPOTrainer
    from trl.experimental.orpo import ORPOConfig, ORPOTrainer

    trainer, config, own = {
        "dpo": (DPOTrainer, DPOConfig, {}),
        "ipo": (DPOTrainer, DPOConfig, {"loss_type": ["ipo"]}),
        "kto": (KTOTrainer, KTOConfig, {"desirable_weight": 1.5, "undesirable_weight": 0.8}),
        "simpo": (CPOTrainer, CPOConfig, {"loss_type": "simpo", "cpo_alpha": 0, "simpo_gamma": 0.165}),
        "orpo": (ORPOTrainer, ORPOConfig, {}),
    }[kind]
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant", "completion": "assistant"}
    turns = [{k: [{"role": roles[k], "content": v}] if k in roles else v for k, v in r.items()} for r in rows]
    plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": []}
    settings = config(str(folder), per_device_train_batch_size=len(rows), beta=0.3, **plain, **own)
    referring = kind in ("dpo", "ipo", "kto")
    reference = {"ref_model": AutoModelForCausalLM.from_pretrained(base)} if referring else {}
    data, tokenizer = Dataset.from_list(turns), AutoTokenizer.from_pretrained(base)
    return trainer(
        model, args=settings, train_dataset=data, eval_dataset=data, processing_class=tokenizer, **reference
    )


@pytest.mark.parametrize("adapter", [PLAIN, None], ids=["lora", "full"])
@pytest.mark.parametrize("kind", TYPES)
def test_loss_and_gradients_are_trls(tmp_path, chatty, in_process, monkeypatch, kind, adapter):
    """At the third step, where the model has left its reference. Ours runs in several micro-batches."""
    real, last = loop.add_gradients, {}

    def watched(network, work, *rest, **options):
        sums = real(network, work, *rest, **options)
        trained = [(name, p) for name, p in network.model.named_parameters() if p.requires_grad]
        last.update({name: (p.detach().clone(), p.grad.clone()) for name, p in trained})
        assert len(work.batches) > 1
        return sums

    monkeypatch.setattr(loop, "add_gradients", watched)
    objective = {"beta": 0.3} | (
        {"desirable_weight": 1.5, "undesirable_weight": 0.8} if kind == "kto" else {}
    )
    train = {"steps": 3, "batch_size": 6, "micro_batch_tokens": 100, "learning_rate": 3e-4, "warmup": 0}
    settings = {"objective": objective, "adapter": adapter, "train": train, "data": {"validation": 0}}
    ours = losses(preferring(Project(tmp_path / "ours", chatty), kind, rows=6, **settings).build())

    model = AutoModelForCausalLM.from_pretrained(chatty)
    if adapter:
        targets = sorted({name.partition(".lora_")[0] for name in last})
        inject_adapter_in_model(LoraConfig(r=16, lora_alpha=16, target_modules=targets), model)
    model.load_state_dict({name: value for name, (value, _) in last.items()}, strict=False)
    # TRL's KTO gives a prompt the answer of the row before it, and ours that of the row after.
    trainer = trl_trainer(kind, model, chatty, (THUMBS if kind == "kto" else PAIRS)[5::-1], tmp_path / "trl")
    expected = trainer.compute_loss(
        model.train(), trainer.data_collator(list(trainer.eval_dataset))
    )  # Not shuffled.
    expected.backward()

    assert ours["train"][-1] == pytest.approx(expected.item(), abs=1e-5)
    assert abs(ours["train"][-1] - ours["train"][0]) > 1e-3
    theirs = {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
    assert max(gradient.abs().max() for gradient in theirs.values()) > 1e-3
    torch.testing.assert_close({name: own for name, (_, own) in last.items()}, theirs, atol=1e-5, rtol=1e-5)
    if kind == "kto":
        assert ours["reference_point"][-1] > 0
    logged = getattr(trainer, "_stored_metrics", None) or trainer._metrics
    for name, theirs in (("chosen_reward", "chosen"), ("rejected_reward", "rejected"), ("margin", "margins")):
        assert ours[name][-1] == pytest.approx(logged["train"][f"rewards/{theirs}"][-1], abs=1e-4)


@torch.no_grad()
def likelihood(model, ids, mask):
    scores = model(torch.tensor([ids])).logits[0, :-1].log_softmax(1)
    return (scores[range(len(ids) - 1), ids[1:]] * torch.tensor(mask[1:])).sum().double()


def rise(models, ids, mask):
    return likelihood(models[1], ids, mask) - likelihood(models[0], ids, mask)


def held_out(project):
    return [(e["input_ids"], e["loss_mask"]) for e in project.examples() if e["split"] == "validation"]


def test_chain_takes_its_parent_for_reference_and_is_evaluated_traced_and_merged(project, in_process):
    project.recipe("first", data={"sources": ["bundled:orders.jsonl"]}, adapter=None)
    result = preferring(project, "dpo", model={"name": None, "recipe": "first"}, rows=30).build()
    assert {"first/trained_model", "reference_scores", "lora_adapter"} <= {*project.built}
    metrics = result.metrics
    assert [metrics["first_loss"], metrics["base_val_loss"]] == pytest.approx([math.log(2)] * 2, abs=1e-5)
    assert metrics["base_val_accuracy"] == losses(result)["accuracy"][0] == 0.5
    assert "val_perplexity" not in metrics
    assert metrics["computed_tokens"] < 0.8 * metrics["tokens"]

    folders = project.build("first").path, project.build(asset="merged_model").path
    models = [*map(AutoModelForCausalLM.from_pretrained, folders)]
    rewards = 0.1 * torch.stack([rise(models, *own) for own in held_out(project)]).view(-1, 2)
    margins = rewards[:, 0] - rewards[:, 1]
    expected = [
        -logsigmoid(margins).mean(),
        margins.mean(),
        rewards[:, 0].mean(),
        (margins > 0).double().mean(),
    ]
    found = [metrics[f"val_{name}"] for name in ("loss", "margin", "chosen_reward", "accuracy")]
    assert found == pytest.approx([*map(float, expected)], abs=1e-5)

    scores = project.build(asset="evaluation").metrics["results"]["validation"]["scores"]
    assert [scores["accuracy"][side]["value"] for side in ("base", "trained")] == [0.5, found[-1]]
    likelihoods = torch.stack([likelihood(models[1], *own) for own in held_out(project)]).view(-1, 2)
    assert (
        scores["accuracy_by_likelihood"]["trained"]["value"] == (likelihoods.argmax(1) == 0).double().mean()
    )
    (traced,) = json.loads(project.command("trace", "default", "--json"))
    assert sum(last - first + 1 for first, last in traced["files"][0]["trained_rows"]) == 16
    assert traced["starts_from"]["recipe"] == "first"


def test_kto_reference_point_is_of_answers_after_another_prompt(project, in_process):
    """Each prompt has two rows here, so the next row's answer would often be its own."""
    rows = [
        {"prompt": pair["prompt"], "completion": pair[side], "label": side == "chosen"}
        for pair in PAIRS[:3]
        for side in ("chosen", "rejected")
    ]
    project.write("held.jsonl", rows)
    result = preferring(project, "kto", adapter=None, data={"validation": ["held.jsonl"]}).build()
    models, own = (
        [*map(AutoModelForCausalLM.from_pretrained, (project.model, result.path))],
        held_out(project),
    )

    def mismatched(at):
        parts = zip(own[at], own[(at // 2 * 2 + 2) % 6], strict=True)
        starts = own[at][1].index(1), own[(at // 2 * 2 + 2) % 6][1].index(1)
        return [prompt[: starts[0]] + answer[starts[1] :] for prompt, answer in parts]

    z = torch.stack([rise(models, *mismatched(at)) for at in range(6)]).mean()
    ratios = torch.stack([rise(models, *row) for row in own])
    expected = (1 - torch.sigmoid(0.1 * (ratios - z) * torch.tensor([1, -1] * 3))).mean()
    assert z > 0
    assert result.metrics["val_reference_point"] == pytest.approx(float(z), abs=1e-4)
    assert result.metrics["val_loss"] == pytest.approx(float(expected), abs=1e-5)
    assert result.metrics["base_val_loss"] == pytest.approx(0.5, abs=1e-5)
    assert result.metrics["base_val_accuracy"] == 0.5
    assert any("`objective.undesirable_weight: 2" in line for line in project.log)
    scores = project.build(asset="evaluation").metrics["results"]["validation"]["scores"]
    assert scores["accuracy"]["trained"]["value"] == result.metrics["val_accuracy"]


def test_orpo_is_finite_for_an_answer_that_is_certain():
    policy = torch.tensor([[0.0, -3.0], [-3.0, 0.0]], requires_grad=True)
    each, _ = orpo(Objective(), 0.1, Answers(policy, torch.zeros(2, 2), torch.ones(2, 2), 0))
    each.sum().backward()
    assert each.isfinite().all()
    assert policy.grad.isfinite().all()


@pytest.mark.slow
@pytest.mark.parametrize("kind", TYPES)
def test_stop_changes_no_bit_and_micro_batches_only_rounding(
    project, tmp_path, in_process, monkeypatch, kind
):
    train = {"checkpoint_every": 2, "validate_every": 2}
    whole = preferring(Project(tmp_path / "whole", project.model), kind, train=train).build()
    stop_at(monkeypatch, 2)
    with pytest.raises(KeyboardInterrupt):
        preferring(project, kind, train=train).build()
    resumed = project.build()
    assert resumed.metrics["resumed_from_step"] == 2
    assert losses(resumed) == losses(whole)
    torch.testing.assert_close(weights(resumed), weights(whole), atol=0, rtol=0)
    assert resumed.metrics["base_val_accuracy"] == whole.metrics["base_val_accuracy"]

    cramped = train | {"micro_batch_tokens": 8, "gradient_checkpointing": True}
    assert_alike(preferring(Project(tmp_path / "cramped", project.model), kind, train=cramped).build(), whole)


def assert_alike(result, reference):
    assert result.fingerprint == reference.fingerprint
    for name in ("train", "margin", "chosen_reward"):
        # A step of KTO that holds one kind of label has no margin.
        own, expected = ([math.nan if x is None else x for x in losses(r)[name]] for r in (result, reference))
        assert own == pytest.approx(expected, abs=1e-4, rel=1e-5, nan_ok=True)
    assert result.metrics["val_loss"] == pytest.approx(reference.metrics["val_loss"], abs=1e-5, rel=1e-5)


@pytest.mark.parametrize("architecture", ["gpt2", "bloom"])
def test_dropout_is_off_in_a_packed_model_and_in_a_padded_one(tmp_path, in_process, architecture):
    rates = {"gpt2": ("resid_pdrop", "attn_pdrop"), "bloom": ("hidden_dropout", "attention_dropout")}
    model = tiny.save(tmp_path / "model", architecture, **dict.fromkeys(rates[architecture], 0.5))
    project = preferring(Project(tmp_path / "project", model), "ipo", train={"gradient_checkpointing": True})
    assert project.build().metrics["first_loss"] == pytest.approx(25, abs=1e-4)


@pytest.mark.parametrize("adapter", [PLAIN, None], ids=["frozen head", "trained head"])
def test_gpus_form_of_the_loss_and_other_chunks_agree(project, tmp_path, in_process, monkeypatch, adapter):
    usual = preferring(Project(tmp_path / "usual", project.model), "simpo", adapter=adapter).build()
    monkeypatch.setattr(loss, "_in_strips", loss._at_once)
    monkeypatch.setattr(loss, "head_rows", lambda *_: 64)
    assert_alike(preferring(project, "simpo", adapter=adapter).build(), usual)


def test_fp16_scales_its_loss_and_follows_fp32(project, in_process):
    exact, half = (
        losses(preferring(project, "dpo", train={"precision": precision}).build())["train"]
        for precision in ("fp32", "fp16")
    )
    assert half == pytest.approx(exact, abs=0.002)
    assert max(exact) - min(exact) > 0.01


@pytest.mark.slow
def test_two_processes_train_as_one_does(project, tmp_path, monkeypatch):
    """KTO has every exchange between processes that the others have. Sharding also gives idle batches."""
    train = {"batch_size": 5, "micro_batch_tokens": 8}
    with monkeypatch.context() as patched:
        patched.setattr(LocalBackend, "run", run_here)
        one = preferring(Project(tmp_path / "one", project.model), "kto", train=train).build()
        preferring(project, "kto", train=train).build(asset="reference_scores")
    two = preferring(project, "kto", train=train | {"processes": 2, "sharding": "fsdp"}).build()
    assert two.metrics["processes"] == 2
    assert_alike(two, one)


def test_reference_scores_are_computed_once_for_the_rows_that_are_reached(project, in_process):
    def scored(**changes):
        project.build(asset="training_set")
        metrics = project.build(asset="reference_scores").metrics
        return [metrics["computed"], metrics["reused"]] if "reference_scores" in project.built else None

    def recipe(kind="dpo", rows=20, beta=0.1, **train):
        preferring(project, kind, rows=rows, objective={"beta": beta}, data={"validation": 0}, train=train)

    recipe(steps=2)
    assert scored() == [16, 0]
    recipe(steps=5)
    assert scored() == [24, 16]
    recipe("ipo", beta=0.5, steps=7, seed=3, learning_rate=1e-2)
    assert scored() is None
    assert list(project.to_build()) == ["lora_adapter"]
    recipe(steps=2, seed=1)
    assert scored() == [0, 16]
    recipe(rows=23, steps=6)
    project.command("gc", "--delete")
    assert scored() == [6, 40]
    assert "reference_scores" not in preferring(project, "simpo").graph().layout


def test_sweep_over_beta_shares_its_reference(project, in_process):
    preferring(project, "dpo", sweep={"objective.beta": [0.1, 0.5]})
    first = project.build("default-beta0.1")
    assert project.build("default-beta0.5").metrics["val_loss"] != first.metrics["val_loss"]
    assert project.built == ["default-beta0.5/lora_adapter"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"objective": {"beta": 0.1}}, "objective.beta: has no effect"),
        ({"objective": {"type": "dpo", "gamma": 1}}, "objective.gamma: has no effect"),
        ({"objective": {"type": "orpo", "desirable_weight": 2}}, "objective.desirable_weight: has no effect"),
        ({"objective": {"type": "ipo", "beta": 0}}, "objective.beta: must be above 0"),
        ({"objective": {"type": "dpo"}, "adapter": {"dropout": 0.1}}, "adapter.dropout: has no effect"),
        ({"objective": {"type": "kto"}, "data": {"train_on": "all"}}, "data.train_on: has no effect"),
        ({"evaluation": [{"metric": "preference"}]}, "evaluation.0.source: is required"),
    ],
)
def test_key_without_effect_is_refused(project, settings, message):
    with pytest.raises(UserError, match=message):
        project.recipe(**settings).graph()
