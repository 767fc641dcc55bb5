import json
import re

import pytest

from lm_assets.data.limits import BadRow
from lm_assets.data.records.formats import formatted
from lm_assets.data.records.molecules import TAGS, tagged
from lm_assets.data.records.shapes import to_records
from lm_assets.errors import UserError
from lm_assets_tests import tiny


def apply_format(name, row):
    return to_records(formatted(name, None, row))


def turns(records):
    (record,) = records
    return [(message["role"], message["content"]) for message in record.messages]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Q", "completion": "A"},
        {"question": "Q", "answer": "A", "id": 4},
        {"instruction": "Q", "input": "", "output": "A", "text": "Q A"},
        {"instruction": "Q", "instances": [{"input": "", "output": "A"}]},
        {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]},
        {
            "messages": [
                {"role": "User", "content": [{"type": "text", "text": "Q"}]},
                {"role": "assistant", "content": "A"},
            ]
        },
        {"messages": '[{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]'},
        {"prompt": [{"role": "user", "content": "Q"}], "completion": [{"role": "assistant", "content": "A"}]},
    ],
)
def test_shapes_are_recognised(row):
    assert turns(to_records(row)) == [("user", "Q"), ("assistant", "A")]


def test_alpaca_with_system_and_history():
    row = {"system": "S", "history": [["q", "a"]], "instruction": "Q", "input": "I", "output": "A"}
    assert turns(to_records(row)) == [
        ("system", "S"),
        ("user", "q"),
        ("assistant", "a"),
        ("user", "Q\n\nI"),
        ("assistant", "A"),
    ]


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([{"role": "user", "content": "Q"}], "no assistant turn"),
        ([{"role": "narrator", "content": "Q"}], "role `narrator`"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "not text"),
        ([{"role": "assistant", "content": "A", "weight": 0.5}], "weight 0.5"),
        ([{"role": "assistant", "content": "A"}] * 2001, "limit of 2,000"),
    ],
)
def test_conversations_that_cannot_be_trained_on(messages, cause):
    with pytest.raises(BadRow, match=cause):
        to_records({"messages": messages})


CHOICES = {"text": ["x", "y"], "label": ["1", "2"]}
QUESTIONS = {
    "boolq": ({"passage": "P", "question": "q", "answer": False}, "B. No"),
    "piqa": ({"goal": "q", "sol1": "x", "sol2": "y", "label": 1}, "B. y"),
    "siqa": (
        {"context": "P", "question": "q", "answerA": "x", "answerB": "y", "answerC": "z", "label": "1"},
        "A. x",
    ),
    "hellaswag": ({"activity_label": "L", "ctx": "q", "endings": list("wxyz"), "label": "3"}, "D. z"),
    "winogrande": ({"sentence": "q _", "option1": "x", "option2": "y", "answer": "2"}, "B. y"),
    "arc_easy": ({"question": "q", "choices": CHOICES, "answerKey": "2"}, "B. y"),
    "arc_challenge": (
        {"question": "q", "choices": CHOICES | {"label": ["A", "B"]}, "answerKey": "A"},
        "A. x",
    ),
    "openbookqa": ({"question_stem": "q", "choices": CHOICES, "answerKey": "1"}, "A. x"),
}


@pytest.mark.parametrize("name", QUESTIONS)
def test_multiple_choice_sets(name):
    row, answer = QUESTIONS[name]
    (_, prompt), (_, completion) = turns(apply_format(name, row))
    assert completion == answer
    assert answer in prompt.splitlines()


def test_unlabelled_question_is_a_bad_row():
    with pytest.raises(BadRow, match="answer is -1"):
        apply_format("piqa", QUESTIONS["piqa"][0] | {"label": -1})


def test_code_feedback_and_madlad():
    chat = {
        "id": 1,
        "messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}] * 2,
    }
    assert len(turns(apply_format("code_feedback", chat))) == 4
    assert apply_format("madlad", {"text": r"a\nb\tc"})[0].text == "a\nb\tc"


def test_metamathqa_is_laid_out_as_eva_does(project):
    project.write("data/a.jsonl", [{"query": "Add.\n1 and 2", "response": "3"}])
    (example,) = project.recipe(extends="eva", data={"format": "metamathqa", "max_length": 256}).examples()
    text = tiny.tokenizer().decode(example["input_ids"])
    assert text.startswith("<s>Below is an instruction that describes a task, paired")
    assert text.endswith("\n\n### Instruction:\nAdd.\n\n### Input:\n1 and 2\n\n### Response: 3</s>")


COMPOUND = {
    "CID": 7,
    "SMILES": "CCO",
    "IUPAC": "",
    "QED": "0.4",
    "RINGCOUNT": 0,
    "formula": "C2H6O",
    "synonyms": [{"name": "ethanol"}],
    "experimental": [{"PROPERTY_NAME": "Boils", "PROPERTY_VALUE": "78"}],
    "related": [{"SMILES": "C" * n, "similarity": 0.456} for n in range(1, 15)],
}


def test_molecule_is_tagged():
    text = tagged(COMPOUND)
    related = re.findall(r"\[SIMILAR\](C+) 0\.46\[/SIMILAR\]", text)
    fields = re.findall(r"\[[A-Z_]+\][^\[]*\[[/A-Z_]+\]", re.sub(r"\[SIMILAR\].*\[/SIMILAR\]", "", text))
    assert len(set(related)) == len(related) == 10
    assert sorted(fields) == [
        "[FORMULA]C2H6O[/FORMULA]",
        "[PROPERTY]Boils 78[/PROPERTY]",
        "[QED]0.40[/QED]",
        "[RINGCOUNT]0[/RINGCOUNT]",
        "[START_SMILES]CCO[END_SMILES]",
        "[SYNONYM]ethanol[/SYNONYM]",
    ]
    assert set(re.findall(r"\[[/A-Z_]+\]", text)) <= set(TAGS)


def test_key_order_is_shuffled_and_reproducible():
    assert tagged(COMPOUND) == tagged(json.dumps(dict(reversed(COMPOUND.items()))))
    first = [tagged(COMPOUND | {"RINGCOUNT": n}).startswith("[START_SMILES]") for n in range(1000)]
    assert sum(first) / 1000 == pytest.approx(1 / 2 + 1 / 14, abs=0.05)


def test_bad_molecules_are_counted_with_their_reasons(project):
    rows = [COMPOUND, {"COLOUR": "red"}, {"QED": "high"}]
    project.write("data/a.jsonl", "".join(json.dumps(row) + "\n" for row in rows) + "{oops\n")
    removed = project.recipe(data={"format": "chemlactica", "allow_bad_rows": 0.8}).removed()
    assert [entry["row"] for entry in removed] == [2, 3, 4]
    assert all(
        word in entry["reason"]
        for word, entry in zip(["COLOUR", "not a number", "JSON"], removed, strict=True)
    )


def test_own_function_is_a_format_and_its_source_is_in_the_fingerprint(project):
    project.write("data/a.jsonl", [{"word": "one"}, {"word": "skip"}])
    code = "def shout(row):\n    return None if row['word'] == 'skip' else row['word'].upper()\n"
    project.write("mine.py", code)
    project.recipe(data={"format": "mine.py:shout"})
    assert [tiny.tokenizer().decode(e["input_ids"]) for e in project.examples()] == ["ONE</s>"]
    project.write("mine.py", code.replace("upper", "title"))
    assert project.to_build()["raw_corpus[data/a.jsonl]"] == "the format's code changed"
    assert [tiny.tokenizer().decode(e["input_ids"]) for e in project.examples()] == ["One</s>"]
    project.write("mine.py", code.replace("upper()", "nothing"))
    with pytest.raises(UserError, match=r"a\.jsonl, row 1 *: the format .* fails on it \(AttributeError"):
        project.examples()
