"""Calls that are held to their tools, in each published template's syntax."""

import json
from functools import cache

import jsonschema
import numpy as np
import pytest

from lm_assets.data.output.spec import OutputSpec
from lm_assets.inference.constraints import Constraints
from lm_assets.inference.reply_form import Parts, ReplyForm
from lm_assets.inference.strict_tools import BadTool, ToolChoice
from lm_assets_tests import tiny
from lm_assets_tests.data.serving import TRL, markers
from lm_assets_tests.inference.test_reply_form import CALLS, REPLIES, TOOLS, template_of, trained_on

HELD = (
    *("default", "qwen3", "qwen2_5", "llama3_1", "gptoss", "inkling", "mistral_large_4"),
    *("qwen3_coder", "qwen3_5_think", "glm4moe", "glm5", "laguna", "deepseekv4_1_flash", "muse_spark"),
)
NAME_ONLY = ("gemma4", "lfm2_2_5", "olmo3_instruct")
STRICT = OutputSpec(tool_calls=True, reasoning=True)
PARAMETERS = {
    "properties": {
        "unit": {"$ref": "#/$defs/Unit"},
        "days": {"anyOf": [{"type": "integer", "minimum": 1, "maximum": 9}, {"type": "null"}]},
        "hot": {"type": "boolean"},
        "at": {"type": "array", "items": {"$ref": "#/$defs/Unit"}, "maxItems": 2},
    },
    "required": ["days"],
    "additionalProperties": False,
    "$defs": {"Unit": {"enum": ["C", "</think>", "7"]}},
}


@cache
def setting(name, special):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(markers(name) if special and name in TRL else [], special_tokens=True)
    form = ReplyForm(template := template_of(name))
    opened = form.thoughts.opened_by(trained_on(template, REPLIES[0])[0])
    return template, tokenizer, form, opened, Constraints(tokenizer, form, [0])


@pytest.mark.parametrize("name", [*HELD, *NAME_ONLY])
@pytest.mark.parametrize("special", [True, False], ids=["marker tokens", "spelt out"])
def test_what_training_writes_is_allowed_and_a_wrong_call_is_not(name, special):
    template, tokenizer, _, opened, constraints = setting(name, special)

    def allowed(parts, spec=STRICT, **choice):
        if not (written := trained_on(template, parts)):
            return None
        held = constraints.of(spec, opened, TOOLS, ToolChoice(**choice))
        return held.start.deep_copy().consume_tokens([*tokenizer.encode(written[1]), 0])

    assert allowed(REPLIES[2]) and [reply for reply in REPLIES if allowed(reply) is False] == []
    assert not allowed(Parts(calls=[("other", {})])) and not allowed(REPLIES[0], required=True)
    assert allowed(REPLIES[3], required=True, name="now") and not allowed(REPLIES[2], name="now")
    if name in HELD:
        assert not allowed(Parts(calls=[("get_weather", {"days": "x"})]))
        assert not allowed(Parts(calls=CALLS), parallel=False)
    person = {"properties": {"name": {"type": "string"}}, "required": ["name"], "type": "object"}
    for spec, answer in ((OutputSpec(("a", "<b>")), "<b>"), (OutputSpec(schema=person), '{"name": "Al"}')):
        assert allowed(Parts(content=answer), spec) and allowed(REPLIES[2], spec)
        assert not allowed(REPLIES[0], spec)


@pytest.mark.parametrize("name", HELD)
def test_any_tokens_that_a_required_call_allows_are_read_as_valid_calls(name):
    _, tokenizer, form, opened, constraints = setting(name, True)
    tools = [{"type": "function", "function": {"name": "set", "parameters": PARAMETERS, "strict": True}}]
    held, chance = constraints.of(None, opened, tools, ToolChoice(required=True)), np.random.default_rng(0)
    ends = np.array([tokenizer.decode([token]) in ('"', "</", ">") for token in range(len(tokenizer))])
    ends[tiny.VOCABULARY :], finished = True, 0
    liking = 1 + 200.0 * ends
    liking[0] = 10_000
    for _ in range(8):
        matcher, tokens = held.start.deep_copy(), []
        while tokens[-1:] != [0] and len(tokens) < 400:
            weights = np.frombuffer(matcher.compute_logit_bias(), np.uint8)[: len(ends)] * liking
            tokens.append(int(chance.choice(len(ends), p=weights / weights.sum())))
            assert matcher.consume_token(tokens[-1]), tokenizer.decode(tokens)
        if tokens.pop() == 0:
            parts, finished = form.parts(text := tokenizer.decode(tokens), opened, tools, True), finished + 1
            assert parts.calls and not parts.content, text
            for call in parts.calls:
                jsonschema.validate(call.arguments, PARAMETERS)
    assert finished


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        ({"parameters": {"properties": {"a": {"type": "array", "uniqueItems": True}}}}, "uniqueItems"),
        ({"parameters": {"type": "dict"}}, "does not describe an object"),
        ({"parameters": json.dumps({})}, "does not describe an object"),
        ({"name": "two words"}, "needs a name"),
    ],
)
def test_a_tool_that_cannot_be_held_is_named_only_if_it_is_strict(function, cause):
    constraints, tools = setting("default", False)[-1], [{"function": {"name": "set"} | function}]
    assert constraints.of(None, False, tools) is None and constraints.of(OutputSpec(("a",)), False, tools)
    with pytest.raises(BadTool, match=f"strict tool .*{cause}"):
        constraints.of(STRICT, False, tools)
