"""`adapter.start_from`, against plain peft."""

import json
import math
import shutil

import huggingface_hub
import pytest
import torch
from huggingface_hub.errors import EntryNotFoundError
from peft import IA3Config, LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from lm_assets.errors import UserError
from lm_assets_tests import tiny
from lm_assets_tests.project import ORDERS, losses

pytestmark = [pytest.mark.usefixtures("in_process"), pytest.mark.filterwarnings("ignore")]

WEIGHTS = "adapter_model.safetensors"
TRAIN = {"steps": 2, "batch_size": 4, "schedule": "constant", "warmup": 0, "max_grad_norm": 0}


def made_by_peft(folder, base, config=None, **options):
    torch.manual_seed(0)
    options = {"r": 4, "target_modules": ["q_proj", "down_proj"], "init_lora_weights": False} | options
    get_peft_model(
        AutoModelForCausalLM.from_pretrained(base), config or LoraConfig(**options)
    ).save_pretrained(folder)
    return folder


def starting(project, source="theirs", name="default", **changes):
    project.write("data/a.jsonl", ORDERS[:4])
    return project.recipe(name, **{"adapter": {"start_from": source}, "train": TRAIN} | changes)


@pytest.mark.parametrize(
    "options",
    [
        {"rank_pattern": {"down_proj": 2}, "alpha_pattern": {"q_proj": 3}, "use_rslora": True},
        {"use_dora": True, "target_modules": "all-linear", "modules_to_save": ["lm_head"]},
    ],
)
def test_training_equals_that_of_plain_peft(project, options):
    folder = made_by_peft(project.path / "theirs", project.model, **options)
    result = starting(project).build()
    model = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(project.model), folder, is_trainable=True
    )
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, 0.005, (0.6, 0.999), weight_decay=0)
    rows = [
        (torch.tensor([own["input_ids"]]), torch.tensor([own["loss_mask"]])) for own in project.examples()
    ]
    targets, expected = sum(mask[:, 1:].sum() for _, mask in rows), []

    def loss(model):
        labelled = ((ids, ids.masked_fill(mask == 0, -100)) for ids, mask in rows)
        return sum(model(ids, labels=labels, num_items_in_batch=targets).loss for ids, labels in labelled)

    for _ in range(2):
        (own := loss(model)).backward()
        optimizer.step()
        optimizer.zero_grad()
        expected.append(own.item())
    assert losses(result)["train"] == pytest.approx(expected, abs=1e-4)
    assert load_file(result.path / WEIGHTS).keys() == load_file(folder / WEIGHTS).keys()
    ours = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(project.model), result.path)
    merged = AutoModelForCausalLM.from_pretrained(project.build(asset="merged_model").path)
    assert [loss(ours).item(), loss(merged).item()] == pytest.approx([loss(model).item()] * 2, abs=1e-3)


def test_its_content_is_in_the_fingerprint_and_its_place_is_not(project, monkeypatch, tmp_path):
    folder = made_by_peft(project.path / "theirs", project.model)
    first = starting(project).build()
    snapshot = shutil.copytree(folder, tmp_path / ("c" * 40))

    def no_config(*_, **__):
        raise EntryNotFoundError("config.json")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", no_config)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: snapshot)
    assert starting(project, "them/adapter").build().fingerprint == first.fingerprint
    project.command("gc", "--delete")
    shutil.rmtree(project.path / ".lm_assets/results")
    assert starting(project, "them/adapter").build().metrics["first_loss"] == first.metrics["first_loss"]
    config = folder / "adapter_config.json"
    config.write_text(config.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert starting(project).build().metrics["first_loss"] == first.metrics["first_loss"]
    made_by_peft(folder, project.model, r=2)
    assert "the starting adapter changed" in starting(project).to_build()["lora_adapter"]


def test_another_recipes_adapter_is_the_start_and_the_reference_of_dpo(project):
    data = {"sources": ["bundled:orders.jsonl"], "validation": 4}
    project.recipe("sft", data=data, adapter={"rank": 4}, model={"add_tokens": ["<new>"]}, train={"steps": 3})
    on = {"extends": "sft", "adapter": {"start_from": {"recipe": "sft"}}}
    project.write("recipes/more.yaml", json.dumps(on))
    more, first = project.build("more"), project.build("sft")
    assert more.metrics["base_val_loss"] == pytest.approx(first.metrics["val_loss"], abs=1e-4)
    assert more.metrics["ranks"] == {name: rank for name, rank in first.metrics["ranks"].items() if rank}
    (traced,) = json.loads(project.command("trace", "more", "--json"))
    assert traced["starts_from"]["fingerprint"] == first.fingerprint
    pairs = {"objective": {"type": "dpo"}, "data": {"sources": ["bundled:order_pairs.jsonl"]}}
    project.write("recipes/dpo.yaml", json.dumps({"extends": "sft", **pairs}))
    project.build("dpo", "reference_scores")
    project.write("recipes/dpo.yaml", json.dumps(on | pairs))
    assert project.build("dpo").metrics["first_loss"] == pytest.approx(math.log(2), abs=1e-4)


@pytest.mark.parametrize(
    ("options", "changes", "message"),
    [
        ({}, {"adapter": {"start_from": "theirs", "rank": 8}}, "adapter.rank: has no effect.*its own config"),
        ({}, {"adapter": {"start_from": "data"}}, "data has no adapter_config.json"),
        ({}, {"adapter": {"start_from": {"recipe": "default"}}}, "goes in a circle"),
        ({}, {"model": {"name": "other"}}, "was trained on .* which is not this recipe's model"),
        ({}, {"model": {"init": "random", "config": {"hidden_size": 32}}}, "cannot be put on.*size mismatch"),
        ({}, {"model": {"init": "random", "config": {"num_hidden_layers": 1}}}, "the model has no"),
        ({}, {"model": {"add_tokens": ["<new>"]}}, "has no rows for these tokens"),
        ({"config": IA3Config()}, {}, "its `peft_type` is 'IA3'"),
        ({"init_lora_weights": "pissa"}, {}, "a base that `pissa` had changed"),
        ({"lora_bias": True}, {}, "its config sets `lora_bias`"),
        ({"target_modules": ["lm_head"]}, {}, "changes .*lm_head"),
    ],
)
def test_conflict_with_the_recipe_or_the_base_is_refused(project, options, changes, message):
    made_by_peft(project.path / "theirs", project.model, **options)
    tiny.save(project.path / "other", intermediate_size=32)
    with pytest.raises(UserError, match=message):
        starting(project, **changes).build()


@pytest.mark.parametrize("name", ["adapter_config.json", WEIGHTS])
def test_file_that_is_cut_short_is_refused(project, name):
    path = made_by_peft(project.path / "theirs", project.model) / name
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(UserError, match=r"^adapter\.start_from: "):
        starting(project).build()
