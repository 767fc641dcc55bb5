"""From a row, in anyone's form, to its messages. The inputs are model-written."""

import json

import pytest

from lm_assets.data.limits import BadRow
from lm_assets.data.records.flags import LeftOut
from lm_assets.data.records.shapes import Seen, to_records
from lm_assets.errors import UserError
from lm_assets.recipe.schema import Columns
from lm_assets_tests.project import ORDERS

ASK, REPLY = {"role": "user", "content": "Any figs?"}, {"role": "assistant", "content": "Nine."}
SCHEMA = {"type": "object", "properties": {"item": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "count", "parameters": SCHEMA}}]
FIGS = {"item": "fig"}
FORMS = {
    "gemini": {
        "systemInstruction": {"role": "system", "parts": [{"text": "Be short."}]},
        "tools": [{"functionDeclarations": [{"name": "count", "parameters": SCHEMA}]}],
        "contents": [
            {"role": "user", "parts": [{"text": "Any figs?"}]},
            {
                "role": "model",
                "parts": [
                    {"text": "Look.", "thought": True},
                    {"functionCall": {"name": "count", "args": FIGS}},
                ],
            },
            {"role": "user", "parts": [{"functionResponse": {"name": "count", "response": {"n": 9}}}]},
            {"role": "model", "parts": [{"text": "Nine."}]},
        ],
    },
    "bedrock": {
        "system": [{"text": "Be short."}],
        "toolConfig": {"tools": [{"toolSpec": {"name": "count", "inputSchema": {"json": SCHEMA}}}]},
        "messages": [
            {"role": "user", "content": [{"text": "Any figs?"}]},
            {
                "role": "assistant",
                "content": [
                    {"reasoningContent": {"reasoningText": {"text": "Look."}}},
                    {"toolUse": {"toolUseId": "a", "name": "count", "input": FIGS}},
                ],
            },
            {
                "role": "user",
                "content": [{"toolResult": {"toolUseId": "a", "content": [{"json": {"n": 9}}]}}],
            },
            {"role": "assistant", "content": [{"text": "Nine."}]},
        ],
    },
    "anthropic": {
        "system": "Be short.",
        "tools": [{"name": "count", "input_schema": SCHEMA}],
        "messages": [
            ASK,
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "Look.", "signature": "x"},
                    {"type": "tool_use", "id": "a", "name": "count", "input": FIGS},
                ],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": '{"n": 9}'}]},
            REPLY,
        ],
    },
    "typed values": {
        "tools": json.dumps(TOOLS),
        "messages": [
            {"role": "system", "content": [{"type": "text", "value": "Be short."}]},
            ASK,
            {
                "role": "assistant",
                "content": [
                    {"type": "reasoning", "value": "Look."},
                    {"type": "tool_call", "value": json.dumps({"name": "count", "arguments": FIGS})},
                ],
            },
            {"role": "tool", "name": "count", "content": {"n": 9}},
            REPLY,
        ],
    },
    "items": {
        "system": "Be short.",
        "tools": TOOLS,
        "messages": [
            ASK,
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Look."}]},
            {"type": "function_call", "call_id": "a", "name": "count", "arguments": FIGS},
            {"type": "function_call_output", "call_id": "a", "output": '{"n": 9}'},
            {"role": "assistant", "content": [{"type": "output_text", "text": "Nine."}]},
        ],
    },
}


def messages(row, **columns):
    (record,) = to_records(row, Columns(**columns) if columns else None)
    return record.messages


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_same_conversation(form):
    (record,) = to_records(FORMS[form])
    system, ask, call, result, reply = record.messages
    assert (system, ask, reply) == ({"role": "system", "content": "Be short."}, ASK, REPLY)
    assert (call["role"], call["content"], call["reasoning_content"]) == ("assistant", "", "Look.")
    assert [own["function"] for own in call["tool_calls"]] == [{"name": "count", "arguments": FIGS}]
    assert (result["role"], result["name"], result["content"]) == ("tool", "count", '{"n": 9}')
    assert record.tools == TOOLS


@pytest.mark.parametrize(
    "row",
    [
        *(
            {"messages": [ASK, REPLY | {key: "Count."}]}
            for key in ("reasoning_content", "Thinking", "reasoning")
        ),
        {
            "messages": [
                ASK,
                {"role": "assistant", "content": [{"type": "reasoning", "text": "Count."}, "Nine."]},
            ]
        },
        {"messages": [ASK, {"role": "assistant", "channel": "analysis", "content": "Count."}, REPLY]},
        {"messages": [ASK, REPLY], "thinking": "Count."},
        {"Question": "Any figs?", "Reasoning": "Count.", "Answer": "Nine."},
    ],
)
def test_reasoning_is_found_in_each_spelling(row):
    assert messages(row) == [ASK, REPLY | {"reasoning_content": "Count."}]


@pytest.mark.parametrize(
    "flag",
    [{"weight": 0}, {"loss": False}, {"loss": 0}, {"loss_weight": 0.0}, {"train": "False"}, {"masked": True}],
    ids=str,
)
def test_a_turn_is_kept_from_training_in_each_spelling(flag):
    assert messages([ASK | flag, REPLY | flag, ASK, REPLY | {"loss": True}]) == [
        *(ASK | {"weight": 0}, REPLY | {"weight": 0}, ASK, REPLY)
    ]


def test_parts_of_a_reply_are_kept_from_training():
    parts = [{"type": "text", "text": "Ten, no. ", "train": False}, {"type": "text", "text": "Nine."}]
    detail = [{"begin_offset": 9, "end_offset": 13, "train": True}]
    expected = {"role": "assistant", "content": "Ten, no. Nine.", "untrained": [[0, 9]]}
    assert messages([ASK, REPLY | {"content": parts}])[1] == expected
    assert messages([ASK, REPLY | {"content": "Ten, no. Nine.", "train_detail": detail}])[1] == expected


@pytest.mark.parametrize(
    "thumb",
    [{"label": False}, {"Label": "FALSE"}, {"kto_tag": 0}, {"thumbs": "down"}, {"weight": 0}],
    ids=str,
)
def test_thumbs_down_is_left_out_even_with_named_columns(thumb):
    for row, columns in (
        ({"messages": [ASK, REPLY]}, {}),
        ({"q": "x", "a": "y"}, {"prompt": "q", "completion": "a"}),
    ):
        with pytest.raises(LeftOut):
            messages(row | thumb, **columns)
        assert len(messages(row | thumb, **columns, ignore=tuple(thumb))) == 2
    assert to_records({"text": "A review."} | thumb)[0].text == "A review."


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Any figs?", "chosen": "Nine.", "rejected": "No."},
        {"prompt": [ASK], "chosen": [REPLY], "rejected": [REPLY | {"content": "No."}]},
        {"prompt": "Any figs?", "chosen": [ASK, REPLY], "rejected": [ASK, REPLY | {"content": "No."}]},
        {"chosen": [ASK, REPLY], "rejected": []},
        {"conversations": [ASK], "chosen": {"from": "gpt", "value": "Nine."}, "rejected": {}},
        {"messages": [ASK, REPLY], "chosen": "Nine.", "rejected": "No."},
        {"input": {"messages": [ASK]}, "preferred_output": [REPLY], "non_preferred_output": []},
    ],
)
def test_a_pair_gives_its_chosen_answer_alone(row):
    seen = Seen()
    assert to_records(row, None, seen)[0].messages == [ASK, REPLY]
    assert seen.unused in ({"rejected"}, {"non_preferred_output"})


def test_replies_within_a_pairs_prompt_are_context():
    row = {"messages": [ASK, REPLY, ASK], "chosen": "Ten.", "rejected": "No."}
    assert [message.get("weight") for message in messages(row)] == [None, 0, None, None]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"messages": [ASK | {"content": "<image>What?"}, REPLY], "images": ["a.png"]}, "has `images`"),
        ({"messages": [ASK | {"images": ["abc"]}, REPLY]}, "message 1 has `images`"),
        ({"contents": [{"role": "user", "parts": [{"inlineData": {}}]}]}, r"not text \(inlineData\)"),
        ({"messages": [ASK, REPLY | {"loss": 0.3}]}, "the loss 0.3"),
        ({"messages": [ASK, REPLY | {"loss": 1, "weight": 0}]}, "disagree"),
        ({"messages": [ASK, REPLY], "sample_weight": 2}, "`sample_weight` is '2'"),
        ({"messages": [ASK, REPLY | {"thinking": "a", "reasoning": "b"}]}, "two different"),
        (
            {"messages": [ASK, REPLY | {"content": ["a", {"type": "thinking", "thinking": "b"}]}]},
            "would move",
        ),
        ({"system": "A", "messages": [{"role": "system", "content": "B"}, ASK, REPLY]}, "keep one"),
        ({"prompt": "x", "answer": "a", "chosen": "b"}, "name the one to train on"),
    ],
)
def test_what_cannot_be_obeyed_is_refused(row, cause):
    with pytest.raises(BadRow, match=cause):
        to_records(row)


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (
            {"messages": [ASK, {"role": "assistant", "reasoning_content": "Hm.", "tool_calls": TOOLS}]},
            870253120200449857,
        ),
        ({"messages": [ASK, REPLY]}, 9014809929412567829),
        (
            {"messages": [ASK | {"weight": 0}, REPLY | {"thinking": "Hm.", "loss": True, "id": 4}]},
            14442043889518377344,
        ),
        (
            {"prompt": [ASK, REPLY, ASK], "completion": [REPLY], "system": "S", "tools": TOOLS},
            3418864899737651124,
        ),
    ],
)
def test_rows_keep_the_hashes_that_stored_shards_know_them_by(row, expected):
    assert to_records(row)[0].stored()["hash"] == expected


def test_thumbs_down_is_counted_and_unused_fields_are_listed(project):
    rows = [order | {"label": n % 3 > 0, "id": n} for n, order in enumerate(ORDERS[:9])]
    project.write("data/a.jsonl", [*rows, {"messages": [ASK | {"mood": "calm"}, REPLY]}])
    assert [example["row"] for example in project.recipe().examples()] == [2, 3, 5, 6, 8, 9, 10]
    assert [(entry["row"], "`label` is false" in entry["reason"]) for entry in project.removed()] == [
        *((1, True), (4, True), (7, True))
    ]
    shown = project.command("inspect")
    assert "3 rows left out" in shown
    assert "Fields that were not used: id, messages[].mood" in shown


def test_a_label_of_several_classes_is_not_taken_for_thumbs(project):
    project.write("data/a.jsonl", [order | {"label": n % 3} for n, order in enumerate(ORDERS[:9])])
    with pytest.raises(UserError, match=r"columns: \{ignore: \[label\]\}"):
        project.recipe().examples()
    assert (
        len(project.recipe(data={"sources": [{"path": "data", "columns": {"ignore": "label"}}]}).examples())
        == 9
    )


def test_a_row_that_lacks_its_answer_is_named_with_a_share_that_would_do(project):
    project.write("data/a.jsonl", [{"prompt": "Alone?"}, *ORDERS[:20]])
    with pytest.raises(UserError) as refusal:
        project.recipe().examples()
    assert str(refusal.value).splitlines() == [
        "data/a.jsonl, row 1: has no `completion`, which other rows have; add it or remove the row.",
        "1 of 21 rows are bad. To leave them out, set `data.allow_bad_rows: 0.05`.",
    ]
    assert len(project.recipe(data={"allow_bad_rows": 0.05}).examples()) == 20


def test_limit_reads_the_first_rows_of_training_files_alone(project):
    project.write("data/a.jsonl", "".join(json.dumps(row) + "\n" for row in ORDERS[:5]) + "{never read\n")
    project.write("held.jsonl", ORDERS[10:16])
    found = project.recipe(data={"limit": 4, "validation": ["held.jsonl"]}).examples()
    assert [example["split"] for example in found] == ["train"] * 4 + ["validation"] * 6
