"""Pairs and thumbs, from their usual forms to their tokens."""

import json

import pytest

from lm_assets.errors import UserError
from lm_assets_tests import tiny
from lm_assets_tests.project import Project, trained_text

pytestmark = pytest.mark.filterwarnings("ignore")


def turns(*texts):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


def reply(text):
    return [{"role": "assistant", "content": text}]


ASKED = turns("Hi", "Hello", "A drink?")
SHARE_GPT = [{"from": {"user": "human"}.get(t["role"], "gpt"), "value": t["content"]} for t in ASKED]
SPOKEN = "\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: A drink?\n\nAssistant:"
HISTORY = {"instruction": "A drink?", "input": "", "history": [["Hi", "Hello"]]}
GOOD, BAD = ASKED + reply("Tea"), ASKED + reply("Mud")
FORMS = {
    "lists": {"prompt": ASKED, "chosen": reply("Tea"), "rejected": reply("Mud")},
    "strings after a list": {"prompt": ASKED, "chosen": "Tea", "rejected": "Mud"},
    "whole conversations": {"chosen": GOOD, "rejected": BAD},
    "ultrafeedback": {"prompt": "A drink?", "chosen": GOOD, "rejected": BAD, "messages": GOOD},
    "as JSON text": {"chosen": json.dumps(GOOD), "rejected": json.dumps(BAD)},
    "transcripts": {"chosen": f"{SPOKEN} Tea", "rejected": f"{SPOKEN} Mud"},
    "a transcript as prompt": {"prompt": SPOKEN, "chosen": "Tea", "rejected": "Mud"},
    "sharegpt": {
        "conversations": SHARE_GPT,
        "chosen": {"from": "gpt", "value": "Tea"},
        "rejected": {"from": "gpt", "value": "Mud"},
    },
    "alpaca": HISTORY | {"chosen": "Tea", "rejected": "Mud"},
    "alpaca with a list": HISTORY | {"output": ["Tea", "Mud"]},
    "a response and a worse": HISTORY | {"response": "Tea", "rejected_response": "Mud"},
    "messages and a worse": {"messages": GOOD, "rejected_response": "Mud"},
    "openai": {
        "input": {"messages": ASKED},
        "preferred_output": reply("Tea"),
        "non_preferred_output": reply("Mud"),
    },
}


def read(project, rows, kind="dpo", columns=None, **data):
    project.write("data/rows.jsonl", rows)
    sources = [{"path": "data/rows.jsonl", "columns": columns}]
    project.recipe(objective={"type": kind}, data={"template": "chatml", "sources": sources} | data)
    return project.examples()


def said(examples):
    return [(e["row"], e.get("side"), *trained_text(tiny.tokenizer(), e)) for e in examples]


def test_every_form_of_pair_gives_the_tokens_of_the_template(project):
    examples = read(project, list(FORMS.values()))
    tokenizer = project.graph().resolved.tokenizer.load()
    sides = (("chosen", "Tea<|im_end|>"), ("rejected", "Mud<|im_end|>"))
    assert said(examples) == [(row, *side) for row in range(1, len(FORMS) + 1) for side in sides]
    expected = [tokenizer.apply_chat_template(own, return_dict=False) for own in (GOOD, BAD)]
    assert [example["input_ids"] for example in examples] == expected * len(FORMS)
    assert project.manifest("training_set")["metrics"]["train_examples"] == len(FORMS)


def test_plain_texts_part_at_a_word_and_columns_name_other_fields(project):
    examples = read(project, [{"chosen": "The sky is grey.", "rejected": "The sky is green."}])
    assert said(examples) == [(1, "chosen", "grey.<|im_end|>"), (1, "rejected", "green.<|im_end|>")]
    row, columns = {"q": "A drink?", "a": ["Mud", "Tea"]}, {"prompt": "q", "chosen": "a.1", "rejected": "a.0"}
    assert [text for *_, text in said(read(project, [row], columns=columns))] == [
        "Tea<|im_end|>",
        "Mud<|im_end|>",
    ]
    assert said(read(project, [row], "sft", columns)) == [(1, None, "Tea<|im_end|>")]
    row = {"question": "A drink?", "answer": "Hot mud", "edited": "Hot tea"}
    found = said(read(project, [row], columns={"chosen": "edited", "rejected": "answer"}))
    assert [text for *_, text in found] == ["Hot tea<|im_end|>", "Hot mud<|im_end|>"]


def test_rows_that_teach_nothing_are_counted_and_left_out(project):
    long = "a b c " * 30
    answers = [("Tea", "Mud"), ("Tea", "Tea"), ("Tea", " "), (reply(""), "Mud"), (f"{long}x", f"{long}y")]
    rows = [{"prompt": "A drink?", "chosen": chosen, "rejected": rejected} for chosen, rejected in answers]
    rows += [rows[0] | {"prompt": long}, rows[0] | {"chosen": f"x{long}", "rejected": f"y{long}"}]
    examples = read(project, rows, max_length=48)
    assert [(e["row"], len(e["input_ids"]) == 48) for e in examples] == [(1, False)] * 2 + [(7, True)] * 2
    reasons = ["do not differ", "empty answer", "empty answer", "do not differ", "no token to train on"]
    removed = project.removed()
    assert [entry["row"] for entry in removed] == [2, 3, 4, 5, 6]
    assert all(reason in entry["reason"] for reason, entry in zip(reasons, removed, strict=True))
    metrics = project.manifest("training_set")["metrics"]
    assert (metrics["rows_removed"]["tie"], metrics["rows_left_out"], metrics["rows_read"]) == (2, 2, 7)


def test_thumbs_come_in_many_spellings_and_only_the_last_reply_counts(project):
    labels = [True, 1, "True", "good", False, 0, "no", -1]
    rows = [{"messages": GOOD, "label": label} for label in labels]
    rows += [{"prompt": ASKED, "completion": reply("Tea"), "kto_tag": False}]
    rows += [{"prompt": "A drink?", "completion": "Tea", "label": True}, FORMS["lists"]]
    sides = ["chosen"] * 4 + ["rejected"] * 5 + ["chosen"] * 2
    expected = [(row, side, "Tea<|im_end|>") for row, side in enumerate(sides, 1)]
    assert said(read(project, rows, "kto")) == [*expected, (11, "rejected", "Mud<|im_end|>")]


@pytest.mark.parametrize(
    "change", [{"label": False}, {"label": None, "chosen": "Tea", "rejected": "Mud", "completion": None}]
)
def test_label_is_part_of_what_a_model_is_keyed_by(project, change):
    row, digests = {"prompt": "A drink?", "completion": "Tea", "label": True}, set()
    for own in (row, row | change):
        read(project, [own], "kto")
        digests.add(project.manifest("training_set")["metrics"]["digest"])
    assert len(digests) == 2


def test_side_that_the_template_splits_keeps_its_sequences(tmp_path):
    forgetting = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{{ m.content if loop.last or m.role == 'user' else m.content | upper }}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    project = Project(tmp_path / "project", tiny.save(tmp_path / "model", template=forgetting))
    row = {"chosen": turns("A drink?", "Tea", "Hot?", "Yes"), "rejected": turns("A drink?", "Mud")}
    found = [
        (side, text.removesuffix("<|im_end|>")) for _, side, text in said(read(project, [row], template=None))
    ]
    assert found == [("chosen", "Tea"), ("chosen", "Yes"), ("rejected", "Mud")]


@pytest.mark.parametrize(
    ("kind", "row", "message"),
    [
        ("dpo", {"prompt": "a", "completion": "b"}, "needs `chosen` and `rejected`"),
        ("dpo", {"text": "a"}, "is a text"),
        ("dpo", {"prompt": "a", "completion": "b", "label": True}, "set `objective.type: kto`"),
        ("dpo", {"chosen": turns("a", "b"), "rejected": turns("c", "d")}, "part at message 1"),
        ("dpo", {"chosen": "a", "rejected": "b"}, "no common start"),
        ("dpo", {"messages": ASKED, "rejected": "b"}, "no better one"),
        ("kto", {"prompt": "a", "completion": "b"}, "needs a `label`"),
        ("kto", {"prompt": "a", "completion": "b", "label": "so-so"}, "its `label` is 'so-so'"),
    ],
)
def test_row_that_is_no_preference_is_refused(project, kind, row, message):
    with pytest.raises(UserError, match=f"rows.jsonl, row 1: .*{message}"):
        read(project, [row], kind)


def test_a_system_turn_in_share_gpt_form_opens_both_sides(project):
    conversation = [{"from": "system", "value": "Be brief."}, *SHARE_GPT]
    examples = read(project, [FORMS["sharegpt"] | {"conversations": conversation}])
    tokenizer, system = project.graph().resolved.tokenizer.load(), {"role": "system", "content": "Be brief."}
    expected = [tokenizer.apply_chat_template([system, *side], return_dict=False) for side in (GOOD, BAD)]
    assert [example["input_ids"] for example in examples] == expected


@pytest.mark.parametrize("kind", ["dpo", "sft"])
def test_a_side_that_repeats_the_prompt_keeps_what_only_the_prompt_has(project, kind):
    system = [{"role": "system", "content": "Be brief."}]
    prompts = [system + ASKED, system + ASKED, system, ASKED]
    sides = [ASKED, ASKED[2:], ASKED, system + ASKED]
    rows = [
        {"prompt": prompt, "chosen": side + reply("Tea"), "rejected": side + reply("Mud")}
        for prompt, side in zip(prompts, sides, strict=True)
    ]
    chosen = [example for example in read(project, rows, kind) if example.get("side") != "rejected"]
    whole = project.graph().resolved.tokenizer.load().apply_chat_template(system + GOOD, return_dict=False)
    assert [example["input_ids"] for example in chosen] == [whole] * 4
    other = [{"role": "system", "content": "Ramble."}]
    with pytest.raises(UserError, match="different system messages"):
        read(project, [rows[3] | {"prompt": other + ASKED}], kind)


@pytest.mark.parametrize("names", [("chosen_rating", "rejected_rating"), ("score_chosen", "score_rejected")])
def test_ratings_are_obeyed_or_refused(project, names):
    pair = {"prompt": "A drink?", "chosen": "Tea", "rejected": "Mud"}
    rows = [
        pair | dict(zip(names, ratings, strict=True)) for ratings in ((10, "9"), (3, 3.0), (None, 1), (1, 2))
    ]
    with pytest.raises(UserError, match=rf"row 4: its `{names[0]}` is below its `{names[1]}`; swap"):
        read(project, rows)
    assert {example["row"] for example in read(project, rows[:3])} == {1, 3}
    assert [(entry["row"], "same rating" in entry["reason"]) for entry in project.removed()] == [(2, True)]
    assert project.manifest("training_set")["metrics"]["unused_fields"] == []
    project.write("data/all.jsonl", rows)
    source = {"path": "data/all.jsonl", "columns": {"ignore": list(names)}}
    assert len(project.recipe(objective={"type": "dpo"}, data={"sources": [source]}).examples()) == 8
