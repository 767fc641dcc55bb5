"""No row is cut unless the recipe asks."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from lm_assets.errors import UserError
from lm_assets_tests import tiny
from lm_assets_tests.project import json_lines

pytestmark = pytest.mark.filterwarnings("ignore")

SMALL = {"adapter": {"init": "default"}, "train": {"steps": 1, "batch_size": 2}}


def words(count):
    """Each takes one token."""
    return " the" * count


def chat(number, length):
    return {"prompt": f"Row {number}?", "completion": words(length)}


@pytest.fixture
def roomy(project, tmp_path):
    project.model = tiny.save(tmp_path / "roomy", max_position_embeddings=2048)
    return project


def test_a_long_conversation_is_trained_whole_beside_blocks_of_text(roomy, in_process):
    roomy.write("data/a.jsonl", [chat(1, 1500), {"text": words(1500)}])
    roomy.write("held.jsonl", [chat(2, 1400)])
    roomy.recipe(
        adapter=SMALL["adapter"], train={"steps": 1, "batch_size": 3}, data={"validation": ["held.jsonl"]}
    )
    (conversation, text, held), metrics = roomy.examples(), roomy.build().metrics
    index = roomy.manifest("training_set")["metrics"]
    assert [sum(example["loss_mask"]) for example in (conversation, text, held)] == [1501, 1501, 1401]
    assert [index[key] for key in ("train_examples", "rows_truncated", "targets_lost")] == [3, 0, 0]
    assert metrics["tokens"] == len(conversation["input_ids"]) + 1501
    ids = torch.tensor([held["input_ids"]])
    labels = ids.masked_fill(torch.tensor([held["loss_mask"]]) == 0, -100)
    plain = AutoModelForCausalLM.from_pretrained(roomy.model)(ids, labels=labels).loss.item()
    assert metrics["base_val_loss"] == pytest.approx(plain, abs=1e-4)
    (scored,) = roomy.build(asset="evaluation").metrics["results"].values()
    assert scored["scores"]["loss"]["base"]["value"] == pytest.approx(plain, abs=1e-4)


def test_rows_that_fit_a_block_have_the_digest_that_they_have_at_its_length(roomy):
    roomy.write("data/a.jsonl", [chat(1, 900), {"text": words(1500)}])
    unset, given = (
        roomy.recipe(data=data).build(asset="training_set") for data in ({}, {"max_length": 1024})
    )
    assert [unset.metrics[key] for key in ("digest", "max_length")] == [given.metrics["digest"], 1024]


def test_a_row_beyond_the_context_is_a_bad_row(project):
    project.write("data/a.jsonl", [chat(1, 5), chat(2, 300), chat(3, 5), chat(4, 5)])
    message = (
        r"data/a.jsonl, row 2: has 3\d\d tokens, too many for the model's context of 256(.|\n)*rows: 0.3"
    )
    with pytest.raises(UserError, match=message):
        project.recipe().examples()
    assert project.recipe(data={"allow_bad_rows": 0.3}).removed() == [
        {"source": "data/a.jsonl", "row": 2, "reason": "longer than the model's context"}
    ]
    assert project.manifest("training_set")["metrics"]["rows_rejected"] == 1
    assert len(project.recipe(data={"max_length": 256}).examples()) == 4


@pytest.mark.parametrize("overlong", ["truncate", "drop"])
def test_max_length_gives_the_share_of_targets_that_it_loses(project, overlong):
    project.write("data/a.jsonl", [chat(1, 9), chat(2, 99), {"prompt": words(60), "completion": words(9)}])
    examples = project.recipe(data={"max_length": 50, "overlong": overlong}).examples()
    lost = 10 + 100 + 10 - sum(sum(example["loss_mask"]) for example in examples)
    metrics = project.manifest("training_set")["metrics"]
    assert (metrics["targets_lost"], metrics["targets_lost_share"]) == (lost, lost / 120)
    assert f"{lost / 120:.1%} of targets lost to `data.max_length`" in project.log[-1]


def test_a_pair_that_differs_only_at_its_end_is_kept_whole(roomy):
    roomy.write("data/a.jsonl", [{"prompt": words(1100), "chosen": "Yes", "rejected": "No"}])
    examples = roomy.recipe(objective={"type": "dpo"}).examples()
    assert [tiny.tokenizer().decode(e["input_ids"]).rpartition("\n")[2] for e in examples] == [
        "Yes</s>",
        "No</s>",
    ]


def test_an_answer_to_a_long_prompt_has_its_room_and_the_fingerprint_says_so(roomy, in_process):
    roomy.write("data/a.jsonl", [{"prompt": words(1000), "answer": "4"}])
    objective = {"type": "grpo", "rewards": ["exact_match"], "generations": 2, "max_new_tokens": 30}
    recipe = {"objective": objective, "adapter": SMALL["adapter"], "train": {"steps": 1, "batch_size": 1}}
    results = [roomy.recipe(data=data, **recipe).build() for data in ({}, {"max_length": 1024})]
    longest = [max(len(s["answer_ids"]) for s in json_lines(r.path / "samples.jsonl")) for r in results]
    assert longest == [30, 1024 - len(roomy.examples()[0]["input_ids"])]


def test_a_teacher_must_hold_the_longest_row(roomy, in_process, tmp_path):
    teacher = tiny.save(tmp_path / "teacher", max_position_embeddings=1200)
    roomy.write("data/a.jsonl", [chat(1, 1500), chat(2, 5)])
    with pytest.raises(UserError, match=r"objective\.teacher: has a context of 1,200 tokens"):
        roomy.recipe(objective={"type": "distill", "teacher": str(teacher)}, **SMALL).build()


def test_the_estimate_counts_whole_rows(roomy):
    roomy.write("data/a.jsonl", [chat(1, 1500), chat(2, 1500)])
    tokens = sum(len(example["input_ids"]) for example in roomy.recipe(**SMALL).examples())
    assert f"{tokens:,} tokens" in roomy.command("plan")
    assert json.loads(roomy.command("plan", "--estimate", "--json"))["tokens"] == tokens
