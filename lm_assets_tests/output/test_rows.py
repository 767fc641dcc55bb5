"""Training rows, held to a recipe's `output`."""

import json

import pytest
from transformers import AutoTokenizer

from lm_assets.data.output.spec import OutputSpec
from lm_assets.errors import UserError
from lm_assets_tests import tiny
from lm_assets_tests.project import trained_text

pytestmark = pytest.mark.filterwarnings("ignore")

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "day": {"type": "string", "format": "date"},
        "guests": {"type": "array", "items": {"$ref": "#/$defs/guest"}},
    },
    "required": ["name"],
    "additionalProperties": False,
    "$defs": {"guest": {"type": "object", "properties": {"role": {}, "age": {"type": "integer"}}}},
}
WRITTEN = '{"name": "Zoë", "guests": [{"role": "user", "age": 3}]}'
SHUFFLED = {"guests": [{"age": 3.0, "role": "user"}], "day": None, "name": "Zoë"}


def targets(project):
    tokenizer = AutoTokenizer.from_pretrained(project.model)
    texts = (text for example in project.examples() for text in trained_text(tokenizer, example))
    return sorted(text.removesuffix("</s>") for text in texts)


def chat(reply):
    return {"messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": reply}]}


@pytest.mark.parametrize(
    "row",
    [
        {"question": "Q", "answer": SHUFFLED},
        {"Prompt": "Q", "Output": json.dumps(SHUFFLED, indent=2)},
        {"prompt": "Q", "completion": f"```json\n{json.dumps(SHUFFLED)}\n```"},
        chat(SHUFFLED),
        chat(json.dumps(SHUFFLED)),
    ],
)
def test_json_is_trained_as_decoding_will_write_it_however_the_row_has_it(project, row):
    project.write("data/rows.jsonl", [row])
    project.write("schema.json", "\ufeff" + json.dumps({"name": "wrapped", "schema": SCHEMA}))
    assert targets(project.recipe(output={"schema": "schema.json"})) == [WRITTEN]


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ({"name": 7}, "at `name`, 7 is not of type 'string'"),
        ({"name": "A", "extra": 1}, "'extra' was unexpected"),
        ({"name": "A", "day": "tomorrow"}, "a `format` or the like is not met"),
        ("{name: 1}", "is not JSON"),
        ('{"name": NaN}', "is not JSON"),
    ],
)
def test_an_answer_that_does_not_fit_is_a_bad_row(project, answer, cause):
    project.write("data/rows.jsonl", [{"prompt": "Q", "answer": value} for value in (SHUFFLED, answer)])
    project.write("schema.json", json.dumps(SCHEMA))
    with pytest.raises(UserError, match=r"data/rows.jsonl, row 2") as caught:
        project.recipe(output={"schema": "schema.json"}).examples()
    assert cause in str(caught.value)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ("{", "is not valid JSON"),
        ('{"type": "text"}', "is not a valid JSON Schema"),
        ('{"name": "Ann", "age": 3}', "may be an example"),
        ('{"type": "array", "uniqueItems": true}', "uniqueItems"),
        ('{"$ref": "http://127.0.0.1:9/other.json"}', "cannot be held to"),
    ],
)
def test_a_schema_that_cannot_be_obeyed_is_refused_before_anything_is_built(project, schema, cause):
    project.write("schema.json", schema)
    with pytest.raises(UserError, match=rf"output.schema: schema.json .*{cause}"):
        project.recipe(output={"schema": "schema.json"}).to_build()


def test_an_object_without_a_schema_says_how_to_train_on_it(project):
    project.write("data/rows.jsonl", [{"prompt": "Q", "answer": SHUFFLED}])
    with pytest.raises(UserError, match=r"output: \{schema"):
        project.recipe().examples()


@pytest.mark.parametrize("header", ["text,label", "Message;Category", "id,sentence,intent"])
@pytest.mark.parametrize("labels", [True, ["Spam", "not spam"]])
def test_a_table_of_labels_needs_no_columns_and_one_label_gets_one_spelling(project, header, labels):
    rows = [
        ("a", "Spam"),
        ("b", " spam "),
        ("c", "Spam"),
        ("d", "not spam"),
        ("e", "not spam"),
        ("f", "NOT  spam"),
    ]
    separator, first = ";" if ";" in header else ",", ["7"] * header.startswith("id")
    project.write("data/rows.csv", "\n".join([header, *(separator.join([*first, *row]) for row in rows)]))
    assert targets(project.recipe(output={"labels": labels})) == ["Spam"] * 3 + ["not spam"] * 3
    assert OutputSpec.read(project.build(asset="training_set").path).labels == ("Spam", "not spam")


def test_labels_may_be_numbers_and_truth_values(project):
    project.write("data/rows.jsonl", [{"text": "a", "label": 0}, {"text": "b", "label": False}])
    assert targets(project.recipe(output=[0, 1, False])) == ["0", "false"]


def test_an_unlisted_label_names_its_row_and_the_nearest_label(project):
    project.write("data/rows.csv", "text,label\na,refund\nb,refnud\n")
    with pytest.raises(UserError, match=r"row 2.*'refnud' is not one of.*did you mean `refund`"):
        project.recipe(output={"labels": ["refund", "late"]}).examples()


def test_two_files_that_spell_a_label_differently_are_named(project):
    project.write("data/a.csv", "text,label\na,refund\n")
    project.write("data/b.csv", "text,label\nb,Refund\n")
    with pytest.raises(UserError, match=r"data/[ab].csv, row 1.*data/[ab].csv, row 1.*list the labels"):
        project.recipe(output={"labels": True}).examples()


def test_a_call_must_fit_its_tool(project, tmp_path):
    project.model = tiny.save(tmp_path / "roomy", max_position_embeddings=512)
    tools = [{"type": "function", "function": {"name": "book", "parameters": SCHEMA}}]

    def calling(name, arguments):
        row = chat("") | {"tools": tools}
        row["messages"][1]["tool_calls"] = [{"function": {"name": name, "arguments": json.dumps(arguments)}}]
        return row

    project.write("data/a.jsonl", [calling("book", SHUFFLED), calling("book", {}), calling("fly", {})])
    project.recipe(output={"tool_calls": True}, data={"allow_bad_rows": 0.9})
    assert targets(project) == [f'<tool_call>{{"name": "book", "arguments": {WRITTEN}}}</tool_call>']
    reasons = [row["reason"] for row in project.removed()]
    assert "'name' is a required property" in reasons[0] and "not among its tools" in reasons[1]


def test_context_that_is_a_list_follows_the_prompt_as_json(project):
    project.write(
        "data/a.jsonl", [{"question": "Two", "asked": asked, "answer": "A"} for asked in (["é"], [])]
    )
    source = {"path": "data", "columns": {"prompt": "question", "input": "asked", "completion": "answer"}}
    decode = AutoTokenizer.from_pretrained(project.model).decode
    texts = {decode(row["input_ids"]) for row in project.recipe(data={"sources": [source]}).examples()}
    assert texts == {f"User:\nTwo{more}\n\nAssistant:\nA</s>" for more in ("", '\n\n["é"]')}


def test_a_price_is_a_multiple_of_a_cent(project):
    project.write("data/a.jsonl", [{"prompt": "Q", "answer": {"price": 19.99}}])
    project.write("schema.json", '{"properties": {"price": {"type": "number", "multipleOf": 0.01}}}')
    assert targets(project.recipe(output={"schema": "schema.json"})) == ['{"price": 19.99}']
