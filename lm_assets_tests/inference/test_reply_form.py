"""What training makes of a reply, with each published template, is read back as that reply."""

import re
from itertools import pairwise

import pytest

from lm_assets.data.limits import BadRow
from lm_assets.data.tokenizing.chat_template import ChatTemplate
from lm_assets.data.tokenizing.conversation_layout import Conversations
from lm_assets.data.tokenizing.tokenizer import TEMPLATES
from lm_assets.inference.reply_form import Parts, ReplyForm
from lm_assets_tests import tiny
from lm_assets_tests.data.serving import TRL, markers

# Left out: later revisions, TRL's own variants, and those that take only typed parts, and cannot be trained.
SOURCES = {
    name: path for name, path in TRL.items() if not re.search("_v|training|idefics|llava|smolvlm", name)
}
SOURCES |= {name: TEMPLATES / f"{name}.jinja" for name in ("default", "chatml")}
ARGUMENTS = {
    "city": "Zürich, it's {near}",
    "code": "007",
    "zip": "8001",
    "days": 3,
    "hot": True,
    "at": {"hours": [1, 2.5], "name": "a, b", "z": None},
}
TYPES = {str: "string", int: "integer", bool: "boolean", dict: "object"}
PROPERTIES = {key: {"type": TYPES[type(own)], "description": "One."} for key, own in ARGUMENTS.items()}
FUNCTION = {"description": "Tells it.", "parameters": {"type": "object", "properties": PROPERTIES}}
TOOLS = [{"type": "function", "function": {"name": name} | FUNCTION} for name in ("get_weather", "now")]
CALLS = [("get_weather", ARGUMENTS), ("now", {}), ("get_weather", {"days": 1})]
REPLIES = [
    Parts("", "It is {warm}, to be\nsure."),
    Parts("Let me see.", "It is warm."),
    Parts("", "", CALLS[:1]),
    Parts("", "", CALLS[1:2]),
    Parts("", "", CALLS),
    Parts("Let me see.", "", CALLS[:1]),
    Parts("", "I will look.", CALLS[:1]),
]


def template_of(name):
    variables = dict(tiny.tokenizer().special_tokens_map)
    return ChatTemplate(
        SOURCES[name].read_text(), variables, markers(name) if name in TRL else ["<|im_end|>"]
    )


def trained_on(template, parts):
    """The prompt and the reply's text, or nothing where the template has no place for such a reply."""
    calls = [
        {"type": "function", "id": f"id000000{at}", "function": {"name": name, "arguments": arguments}}
        for at, (name, arguments) in enumerate(parts.calls)
    ]
    more = {"reasoning_content": parts.reasoning, "tool_calls": calls}
    reply = {"role": "assistant", "content": parts.content} | {key: own for key, own in more.items() if own}
    try:
        turns = [{"role": "user", "content": "Well?"}, reply]
        (text, spans), *others = Conversations(template).with_targets(turns, TOOLS if calls else None)[0]
    except BadRow:
        return None
    stop = next(filter(text[: spans[0][1]].endswith, [*template.stops, "</s>"]))
    return None if others or spans[1:] else (text[: spans[0][0]], text[slice(*spans[0])].removesuffix(stop))


@pytest.mark.parametrize("name", SOURCES)
def test_a_trained_reply_is_read_back_and_its_parts_only_grow(name):
    form = ReplyForm(template := template_of(name))
    for expected in REPLIES[: -1 if name == "gptoss" else None]:  # Its text beside a call is its thought.
        if written := trained_on(template, expected):
            text, opened = written[1], form.thoughts.opened_by(written[0])
            assert form.parts(text, opened, TOOLS, True) == expected, text
            so_far = [form.parts(text[:end], opened, TOOLS, False) for end in range(len(text) + 1)]
            for before, after in pairwise([*so_far, expected]):
                assert after.content.startswith(before.content), text
                assert after.reasoning.startswith(before.reasoning), text
            assert expected.calls or so_far[-1] == expected


TEXT, WHOLE = {"type": "string"}, {"type": "integer"}


@pytest.mark.parametrize(
    ("parameters", "written", "value"),
    [
        (
            {"properties": {"a": {"$ref": "#/$defs/A"}}, "$defs": {"A": {"$ref": "#/$defs/B"}, "B": TEXT}},
            "1.50",
            "1.50",
        ),
        ({"$ref": "#/definitions/P", "definitions": {"P": {"properties": {"a": TEXT}}}}, "true", "true"),
        ({"allOf": [{"properties": {"b": WHOLE}}, {"properties": {"a": {"allOf": [TEXT]}}}]}, "7", "7"),
        ({"properties": {"a": {"enum": ["1.5", "1.50"]}}}, "1.50", "1.50"),
        ({"properties": {"a": {"const": "7"}}}, "8", "8"),
        ({"properties": {"a": {"oneOf": [TEXT | {"enum": ["auto"]}, WHOLE]}}}, "7", 7),
        ({"properties": {"a": {"anyOf": [{"type": ["string", "null"]}]}}}, "7", "7"),
        ({"properties": {"a": {"anyOf": [TEXT, {"type": "null"}]}}}, "null", None),
        ({"properties": {"a": TEXT | {"nullable": True}}}, "null", None),
        (
            {"properties": {"a": {"$ref": "#/$defs/A"}}, "$defs": {"A": {"type": "object"}}},
            '{"b": 2}',
            {"b": 2},
        ),
        ({"additionalProperties": TEXT}, "[1]", "[1]"),
        ({"properties": {"a": {"anyOf": [{"$ref": "#/properties/a"}] * 50}}}, "7", 7),
        ({"properties": {"a": {"$ref": "#/nowhere"}, "b": True}}, "7", 7),
    ],
)
def test_an_unquoted_argument_has_the_type_that_the_whole_schema_gives(parameters, written, value):
    tools = [{"type": "function", "function": {"name": "set", "parameters": parameters}}]
    text = f"<tool_call>\n<function=set>\n<parameter=a>\n{written}\n</parameter>\n</function>\n</tool_call>"
    ((_, arguments),) = ReplyForm(template_of("qwen3_coder")).parts(text, False, tools, True).calls
    assert repr(arguments) == repr({"a": value})


def test_a_thought_that_nothing_opened_is_sent_again_as_reasoning_once_it_is_closed():
    form, text = ReplyForm(template_of("default")), "Hm.</think>\nYes."
    states = [Parts(), *(form.parts(text[:end], False, None, False) for end in range(len(text) + 1))]
    sent = zip(*(now.since(before) for before, now in pairwise(states)), strict=True)
    assert list(map("".join, sent)) == ["Hm.", "Hm.Yes."]
    assert form.parts(text, False, None, True) == Parts("Hm.", "Yes.")


def test_the_usual_families_have_calls():
    names = ("qwen3", "qwen3_coder", "llama3_1", "gptoss", "gemma4", "glm4moe", "lfm2_2_5", "mistral_large_4")
    assert all(trained_on(template_of(name), REPLIES[2]) for name in (*names, "default"))


@pytest.mark.parametrize(
    "text, content, calls",
    [
        ('<tool_call> {"name":"now",\n"arguments":{ }} </tool_call>\nDone.', "\nDone.", CALLS[1:2]),
        (
            '<tool_call>{"name": "now", "arguments": {"a": "</tool_call>"}}</tool_call>',
            "",
            [("now", {"a": "</tool_call>"})],
        ),
        ('<tool_call>{"name": "now", "arguments": {"a": ', None, []),
        ('<tool_call>{"name": "now", "arguments": {"a": NaN}}</tool_call>', None, []),
    ],
)
def test_a_call_may_be_spaced_otherwise_and_a_broken_one_stays_text(text, content, calls):
    parts = ReplyForm(template_of("default")).parts(text, False, TOOLS, True)
    assert parts == Parts("", text if content is None else content, calls)
