import dataclasses
import json

import pytest
from transformers import TrainingArguments

from lm_assets.errors import UserError
from lm_assets.recipe.loader import load_recipe
from lm_assets.recipe.peer_keys import SAME
from lm_assets.recipe.schema import Recipe, Train


def faults(project, text):
    project.write("recipes/mine.yaml", text)
    with pytest.raises(UserError) as raised:
        load_recipe(project.path, "mine")
    lines = str(raised.value).splitlines()
    assert all(line.startswith("recipes/mine.yaml: ") for line in lines)
    return dict(line.split(": ", 2)[1:] for line in lines)


def test_all_unknown_keys_are_named_at_once_with_our_equivalents(project):
    found = faults(
        project,
        """
        model: {name: m, load_in_4bit: true}
        output_dir: out
        data:
          max_samples: 10
          sources: [{path: a.jsonl, type: alpaca}, {dataset: a/b, name: main}]
        adapter: {lora_alpha: 8, init: piza}
        train: {gradient_accumulation_steps: 4, warmup_steps: 2, learnig_rate: 1, packing: true, qqq: 1}
        objective: {num_generations: 4}
        sweep: {train.num_epochs: [1, 2]}
        """,
    )
    expected = {
        "model.load_in_4bit": "`model.quantize: 4bit`",
        "output_dir": "Not needed here: results go to the store",
        "data.max_samples": "here that is `data.limit`",
        "data.sources.0.type": "here that is `columns`",
        "data.sources.1.name": "here that is `config`",
        "adapter.lora_alpha": "here that is `adapter.alpha`",
        "adapter.init": "did you mean `pissa`",
        "train.gradient_accumulation_steps": "here that is `train.batch_size`",
        "train.warmup_steps": "here that is `train.warmup`",
        "train.learnig_rate": "did you mean `train.learning_rate`",
        "train.packing": "a step here counts rows",
        "train.qqq": "the keys here are steps, epochs",
        "objective.num_generations": "here that is `objective.generations`",
        "sweep": "here that is `train.epochs`",
    }
    assert list(found) == list(expected)
    assert [key for key, words in expected.items() if words not in found[key]] == []


@pytest.mark.parametrize("section", ["", "train", "data", "model"])
def test_no_key_of_training_arguments_gets_a_guess(project, section):
    names = {field.name for field in dataclasses.fields(TrainingArguments) if field.init}
    values = dict.fromkeys(sorted(names - {*Train.keys(), "project"}), 1)
    found = faults(project, json.dumps({section: values} if section else values))
    assert len(found) == len(values)
    assert [key for key, text in found.items() if "did you mean" in text or "keys here" in text] == []


def test_every_equivalent_is_a_key_of_ours():
    for path in SAME:
        *parents, key = path.split(".")
        section = Recipe
        for parent in parents:
            section = section.subsection(parent)
        assert key in section.keys(), path  # noqa: SIM118


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        ("evaluation: {metric: bleu}", None),
        ("train: {schedule: json}", None),
        ("train: {optimizer: sgd}", None),
        ("train: {max_turns: 4}", "objective.max_turns"),
        ("train: {max_lanes: 4}", None),
        ("evaluation: {max_lanes: 4}", None),
        ("data: {sources: [{path: a, answered_by: {url: 'http://h/v1', name: m, top_p: 1}}]}", None),
        ("evaluation: {metric: exact}", "exact_match"),
        ("evaluation: {metric: rougeL}", "rouge_l"),
        ("train: {schedule: cosin}", "cosine"),
        ("train: {stesp: 1}", "train.steps"),
        ("train: {batchsize: 1}", "train.batch_size"),
        ("trian: {}", "train"),
    ],
)
def test_a_hint_is_given_only_where_it_is_close(project, text, hint):
    least = "model: {name: m}\n" + ("" if text.startswith("data") else "data: {sources: [a]}\n")
    (said,) = faults(project, least + text).values()
    if hint:
        assert f"did you mean `{hint}`?" in said
    else:
        assert "did you mean" not in said
        assert "The choices are" in said or "the keys here are" in said


@pytest.mark.parametrize(
    "changes",
    [
        {"extends": "json"},
        {"data": {"format": "json"}},
        {"data": {"template": "json"}},
        {"adapter": {"targets": ["json"]}},
        {"objective": {"type": "grpo", "rewards": ["json"]}},
        {"model": {"init": "random", "config": {"json": 1}}},
        {"model": {"init": "random", "config": {"model_type": "json"}}},
    ],
    ids=str,
)
def test_a_name_that_is_like_no_other_gets_no_hint(project, in_process, changes):
    with pytest.raises(UserError, match="json") as refusal:
        project.recipe(**changes).build()
    assert "did you mean" not in str(refusal.value)


@pytest.mark.parametrize(("key", "name"), [("st\u00a0eps", "no-break space"), ("steps\u200b", "zero width")])
def test_a_character_that_cannot_be_seen_in_a_key_is_named(project, key, name):
    (said,) = faults(project, f"extends: default\ntrain:\n  {key}: 2").values()
    assert name in said
