import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from lm_assets.data.tokenizing.encoder import Encoder
from lm_assets.errors import UserError
from lm_assets_tests import tiny
from lm_assets_tests.data.serving import TRL
from lm_assets_tests.project import trained_text

INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Say é"},
    {"role": "assistant", "content": "é"},
    {"role": "user", "content": "é again"},
    {"role": "assistant", "content": "é again"},
]
TURN = "<|im_start|>{{ m.role }}\n{{ TEXT }}<|im_end|>{{ '\\n' }}"
PROMPT = "{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
CHATML = "{% for m in messages %}" + TURN.replace("TEXT", "m.content") + "{% endfor %}" + PROMPT
TEMPLATES = {
    "no markers": (CHATML, ["é<|im_end|>", "é again<|im_end|>"]),
    "no generation prompt": (CHATML.removesuffix(PROMPT), ["é<|im_end|>", "é again<|im_end|>"]),
    "eos after the last turn": (
        CHATML.replace("{% endif %}", "{% else %}</s>{% endif %}"),
        ["é<|im_end|>", "é again<|im_end|>"],
    ),
    "thinks only in the last turn": (
        CHATML.replace(
            "m.content", "('<think></think>' if loop.last and m.role == 'assistant' else '') + m.content"
        ),
        ["é<|im_end|>", "<think></think>é again<|im_end|>"],
    ),
}
MOVES_SYSTEM = (
    "{% for m in messages[1:] if messages[0].role == 'system' %}{% if m.role == 'user' %}[INST]"
    "{{ messages[0].content if loop.last }}{{ m.content }}[/INST]{% else %} {{ m.content }}</s>{% endif %}"
    "{% else %}{% for m in messages %}{{ ' ' if m.role != 'user' }}{{ m.content }}"
    "{{ '</s>' if m.role != 'user' }}{% endfor %}{% endfor %}"
)


def examples(project, tmp_path, rows, template=None, adds_bos=False, **data):
    folder = tiny.save(tmp_path / "model", template=template, adds_bos=adds_bos)
    project.write("data/a.jsonl", rows)
    return AutoTokenizer.from_pretrained(folder), project.recipe(
        model={"name": str(folder)}, data=data
    ).examples()


@pytest.mark.parametrize("name", TEMPLATES)
def test_only_replies_and_their_end_markers_are_trained(project, tmp_path, name):
    template, expected = TEMPLATES[name]
    tokenizer, (example,) = examples(project, tmp_path, [{"messages": CHAT}], template)
    assert example["input_ids"] == tokenizer.apply_chat_template(CHAT)["input_ids"]
    assert trained_text(tokenizer, example) == expected


def test_a_template_that_moves_the_system_message_gives_a_sequence_for_each_reply(project, tmp_path):
    tokenizer, found = examples(project, tmp_path, [{"messages": CHAT}], MOVES_SYSTEM)
    assert [tokenizer.decode(example["input_ids"]) for example in found] == [
        "[INST]Be brief.Say é[/INST] é</s>",
        "[INST]Say é[/INST] é</s>[INST]Be brief.é again[/INST] é again</s>",
    ]
    assert [trained_text(tokenizer, example) for example in found] == [[" é</s>"], [" é again</s>"]]


def test_options_and_weights_choose_the_turns(project, tmp_path):
    tokenizer, (last,) = examples(project, tmp_path, [{"messages": CHAT}], CHATML, train_on="last_turn")
    assert trained_text(tokenizer, last) == ["é again<|im_end|>"]
    assert all(examples(project, tmp_path, [{"messages": CHAT}], CHATML, train_on="all")[1][0]["loss_mask"])
    weighted = [{"messages": [*CHAT[:4], CHAT[4] | {"weight": 0}]}]
    assert trained_text(tokenizer, examples(project, tmp_path, weighted, CHATML)[1][0]) == ["é<|im_end|>"]


@pytest.mark.parametrize("template", ["{{ bos_token }}" + CHATML, None], ids=["its own", "ours"])
def test_one_bos_in_training_and_in_generation(project, tmp_path, in_process, template):
    _, (example,) = examples(project, tmp_path, [{"messages": CHAT}], template, adds_bos=True)
    project.recipe(model={"name": str(tmp_path / "model")}, adapter={"init": "default"}, train={"steps": 1})
    saved = AutoTokenizer.from_pretrained(project.build().path)
    prompt = saved.apply_chat_template(CHAT[:2], add_generation_prompt=True)["input_ids"]
    assert example["input_ids"].count(1) == prompt.count(1) == 1
    assert example["input_ids"][: example["loss_mask"].index(1)] == prompt


def test_result_stops_at_the_end_of_a_turn(project, tmp_path, in_process):
    examples(project, tmp_path, [{"messages": CHAT}], CHATML)
    project.recipe(model={"name": str(tmp_path / "model")}, adapter=None, train={"steps": 1})
    assert json.loads((project.build().path / "generation_config.json").read_text())["eos_token_id"] == [0, 3]


def test_token_that_straddles_prompt_and_answer_is_trained(project):
    project.write("data/a.jsonl", [{"prompt": "Cost: ", "completion": "$5"}])
    (example,) = project.recipe(data={"template": "plain"}).examples()
    assert len(tiny.tokenizer().encode(" $")) == 1
    assert trained_text(tiny.tokenizer(), example) == [" $5</s>"]


ARGUMENTS = [{"x": 1}, {"city": "Oslo"}, {"x": "a"}]


def calling(arguments):
    call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
    return {"messages": [{"role": "user", "content": "Go"}, {"role": "assistant", "tool_calls": [call]}]}


@pytest.mark.parametrize("encode", [dict, json.dumps], ids=["objects", "text"])
def test_tool_arguments_keep_their_keys_and_types(project, tmp_path, encode):
    template = CHATML.replace("m.content", "m.tool_calls[0].function | tojson if m.tool_calls else m.content")
    tokenizer, found = examples(project, tmp_path, [calling(encode(a)) for a in ARGUMENTS], template)
    assert [trained_text(tokenizer, example) for example in found] == [
        [json.dumps({"name": "f", "arguments": a}) + "<|im_end|>"] for a in ARGUMENTS
    ]


def test_parquet_adds_no_null_arguments(project):
    pq.write_table(
        pa.Table.from_pylist([calling(a) for a in ARGUMENTS[:2]]), project.write("data/a.parquet", "")
    )
    assert [trained_text(tiny.tokenizer(), example)[0] for example in project.recipe().examples()] == [
        f'<tool_call>{{"name": "f", "arguments": {json.dumps(a)}}}</tool_call></s>' for a in ARGUMENTS[:2]
    ]


@pytest.mark.parametrize(
    ("template", "row", "message"),
    [
        (CHATML, calling({}), "row 1: the chat template leaves out its tool calls"),
        (
            "{{ raise_exception('No system role') if messages[0].role == 'system' }}" + CHATML,
            {"messages": CHAT},
            "row 1: .*No system role",
        ),
        ("{{ messages[0].content }}", {"messages": CHAT}, "leaves out the assistant's reply"),
        ("{% for %}", {"messages": CHAT}, "chat template refuses it"),
        ("{{ messages.__class__.__mro__ }}", {"messages": CHAT}, "unsafe"),
    ],
)
def test_template_that_cannot_serve_is_named(project, tmp_path, template, row, message):
    with pytest.raises(UserError, match=message):
        examples(project, tmp_path, [row], template)


def test_chats_in_each_common_form_match_apply_chat_template(project, tmp_path):
    share_gpt = [{"from": {"user": "human"}.get(m["role"], "gpt"), "value": m["content"]} for m in CHAT[1:]]
    unasked = [CHAT[0], CHAT[2]]
    rows = [{"id": "a", "conversations": share_gpt}, {"messages": CHAT}, {"messages": unasked}]
    tokenizer, found = examples(project, tmp_path, rows, TRL["smollm2"].read_text())
    for messages, example in zip([CHAT[1:], CHAT, unasked], found, strict=True):
        assert example["input_ids"] == tokenizer.apply_chat_template(messages)["input_ids"]
        replies = [m["content"] + "<|im_end|>" for m in messages if m["role"] == "assistant"]
        assert trained_text(tokenizer, example) == replies


def test_openai_tool_calls_match_apply_chat_template(project):
    tools = [{"type": "function", "function": {"name": "f"}}]
    row = calling('{"x": 1}') | {"tools": tools, "parallel_tool_calls": False}
    project.write("data/a.jsonl", [row])
    (example,) = project.recipe(data={"template": "chatml"}).examples()
    tokenizer = project.graph().resolved.tokenizer.load()
    assert example["input_ids"] == tokenizer.apply_chat_template(row["messages"], tools)["input_ids"]
    call = '<tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call><|im_end|>'
    assert trained_text(tokenizer, example) == [call]


@pytest.fixture(scope="module")
def real():
    tokenizer = AutoTokenizer.from_pretrained(INSTRUCT)
    return tokenizer, Encoder(tokenizer.backend_tokenizer.to_str())


@pytest.mark.slow
@given(
    texts=st.lists(
        st.text(st.characters(codec="utf-8") | st.sampled_from(" \n\x04'1"), min_size=1),
        min_size=1,
        max_size=12,
    )
)
def test_fast_backend_gives_the_reference_ids(real, texts):
    tokenizer, encoder = real
    assert [ids.tolist() for ids in encoder.ids(texts)[0]] == tokenizer(texts, add_special_tokens=False)[
        "input_ids"
    ]


@pytest.mark.slow
def test_fast_backend_takes_all_that_it_can_and_masks_alike(real):
    encoder = Encoder(real[0].backend_tokenizer.to_str())
    texts, spans = ["naïve 世界 says hi", "a \x04 b"], [[(6, 13)], [(4, 5)]]
    fast, taken = encoder.masked(texts, spans)
    assert taken == encoder.ids(texts)[1] == 1
    encoder.fast = None
    assert [mask.tolist() for _, mask in fast] == [
        mask.tolist() for _, mask in encoder.masked(texts, spans)[0]
    ]
