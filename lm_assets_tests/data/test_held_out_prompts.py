"""No row of an evaluation or of a validation file is trained on."""

import pytest

from lm_assets.errors import UserError
from lm_assets.recipe.rules.data import scores_training_rows

pytestmark = pytest.mark.filterwarnings("ignore")

ROWS = [{"question": f"How many in crate {n}?", "answer": f"{n}"} for n in range(6)]
SMALL = {"adapter": {"init": "default"}, "train": {"steps": 1, "batch_size": 2}}
IN_EVALUATION = "its prompt is in an evaluation's file"


def turns(*texts, system=None):
    first = [{"role": "system", "content": system}] if system else []
    rest = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
    return {"messages": first + rest}


def scoring(source="test.jsonl", **entry):
    return [{"source": source, "metric": "exact_match"} | entry]


def removed_rows(project, **recipe):
    return [entry["row"] for entry in project.recipe(**recipe).removed()]


@pytest.mark.parametrize("source", ["data", "data/*.jsonl"])
def test_a_file_that_a_folder_or_a_glob_merely_matches_is_left_out(project, source):
    project.write("data/a.jsonl", ROWS[:4])
    project.write("data/b.jsonl", [{"question": "Which?", "choices": ["a", "b"], "gold": 0}])
    project.recipe(data={"sources": [source]}, evaluation=scoring("./data/b.jsonl", metric="multiple_choice"))
    assert {example["source"] for example in project.examples()} == {"data/a.jsonl"}
    assert any("b.jsonl (an evaluation scores it)" in line for line in project.log)


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("test.jsonl", [ROWS[2] | {"answer": "other"}], {}),
        ("test.jsonl", [{"question": "No answer", "answer": {}}, {"prompt": " How many  in crate 2?\n"}], {}),
        ("test.jsonl", [turns(ROWS[2]["question"], "2", "Sure?", "Yes.", system="Count.")], {}),
        ("test.jsonl", [{"prompt": ROWS[2]["question"], "chosen": "2", "rejected": "3"}], {}),
        ("test.csv", "q,a\nHow many in crate 2?,2\n", {"columns": {"prompt": "q", "completion": "a"}}),
    ],
    ids=["another answer", "other spaces", "a longer chat", "a pair", "columns"],
)
def test_a_row_whose_prompt_is_scored_is_left_out_and_counted(project, name, content, options):
    project.write("data/a.jsonl", ROWS)
    project.write(name, content)
    project.recipe(evaluation=scoring({"path": name} | options, limit=1))
    assert project.removed() == [{"source": "data/a.jsonl", "row": 3, "reason": IN_EVALUATION}]
    assert project.manifest("training_set")["metrics"]["rows_removed"]["asked_in_evaluation"] == 1


def test_an_evaluation_is_read_with_the_columns_of_the_training_files(project):
    project.write("data/a.csv", "said,meant\nHi,greeting\nBye,parting\n")
    project.write("test.csv", "said,meant\nBye,parting\n")
    data = {"sources": [{"path": "data", "columns": {"prompt": "said", "completion": "meant"}}]}
    assert removed_rows(project, data=data, evaluation=scoring("test.csv")) == [2]


@pytest.mark.parametrize("held_out_by", ["validation", "evaluation"])
def test_a_shared_greeting_or_another_system_message_is_another_prompt(project, held_out_by):
    chats = [turns("Hi", "Ho", asked, "Yes") for asked in ("Figs?", "Nuts?")]
    summaries = [turns("Sum it up.", "Done", system=text) for text in ("Text one.", "Text two.")]
    project.write("data/a.jsonl", [*chats, *summaries, {"text": "One page."}, {"text": "Another."}])
    project.write("test.jsonl", [chats[1], summaries[1], {"text": "Another."}])
    recipes = {
        "validation": {"data": {"validation": ["test.jsonl"]}},
        "evaluation": {"evaluation": scoring()},
    }
    assert removed_rows(project, **recipes[held_out_by]) == [2, 4, 6]


def test_rows_that_all_have_one_prompt_are_told_apart_by_their_answers(project):
    project.write("data/a.jsonl", [turns("A poem.", f"Verse {n}") for n in range(3)])
    project.write("test.jsonl", [turns("A poem.", "Verse 1")])
    with pytest.raises(UserError, match=r"No rows are left.*set `data.split_by: row`"):
        project.recipe(evaluation=scoring()).removed()
    assert removed_rows(project, data={"split_by": "row"}, evaluation=scoring()) == [2]


def test_the_training_rows_can_be_scored_on_purpose(project):
    project.write("data/a.jsonl", ROWS)
    project.recipe(data={"sources": ["data/a.jsonl"]}, evaluation=scoring("./data/a.jsonl"))
    assert len(project.examples()) == len(ROWS)
    recipe = project.graph().recipe
    assert scores_training_rows(recipe, recipe.evaluation[0])
    recipe = project.recipe(evaluation=scoring("data/a.jsonl")).graph().recipe
    assert not scores_training_rows(recipe, recipe.evaluation[0])
    with pytest.raises(UserError, match="To score the training rows on purpose"):
        project.examples()


def test_only_an_overlap_changes_the_training_set_or_the_model(project, in_process):
    project.write("data/a.jsonl", ROWS[:4])
    model = project.recipe(**SMALL).build().fingerprint
    project.write("test.jsonl", ROWS[4:])
    assert project.recipe(evaluation=scoring(), **SMALL).to_build() == {}
    assert (project.build().fingerprint, project.built) == (model, [])
    project.write("test.jsonl", ROWS[3:])
    assert {"training_set", "lora_adapter"} <= project.to_build().keys()
    assert project.build().fingerprint != model


@pytest.mark.parametrize("content", [None, "[{", '{"riddle": "?"}'], ids=["missing", "damaged", "unknown"])
def test_a_file_that_cannot_be_compared_is_named_and_is_compared_once_it_can_be(project, content):
    project.write("data/a.jsonl", ROWS)
    if content:
        project.write("test.jsonl", content)
    assert removed_rows(project, evaluation=scoring()) == []
    (notice,) = [line for line in project.log if "may be among those trained on" in line]
    assert "test.jsonl" in notice
    project.write("test.jsonl", ROWS[:1])
    assert removed_rows(project, evaluation=scoring()) == [1]
