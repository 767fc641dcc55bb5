"""Replies that are held to a format or to tools, and their log-probabilities, through the official client."""

import json
import random
import socket
from typing import Literal

import jsonschema
import openai
import pytest
import torch
from pydantic import BaseModel, Field

from lm_assets.data.output.spec import OutputSpec
from lm_assets.errors import UserError
from lm_assets.inference import sampling
from lm_assets.inference.reply_form import Parts, ReplyForm
from lm_assets.serving.reply_check import ReplyCheck
from lm_assets_tests import tiny
from lm_assets_tests.inference.test_reply_form import template_of
from lm_assets_tests.project import json_lines
from lm_assets_tests.serving.lessons import GREETING, TOOLS, plain_rough, user

pytestmark = pytest.mark.filterwarnings("ignore")


def bias(characters, amount):
    return {str(tiny.tokenizer().convert_tokens_to_ids(character)): amount for character in characters}


CLOSERS = bias('"]},', 4)
UNIQUE = {"type": "object", "properties": {"a": {"type": "array", "uniqueItems": True}}}


class Item(BaseModel):
    size: Literal["S", "L"]
    count: int = Field(ge=1, le=9)


class Order(BaseModel):
    note: str | None = Field(max_length=3)
    items: list[Item] = Field(min_length=1, max_length=2)


def held_to(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "it", "schema": schema}}}


def random_schema(chance, depth):
    low = chance.randint(-50, 50)
    leaves = [
        {"type": "string", "minLength": chance.randint(0, 2), "maxLength": chance.randint(2, 6)},
        {"type": "string", "pattern": chance.choice([r"^[a-c]{2}\d$", "^(é|</think>)x?$"])},
        {"type": "string", "format": chance.choice(["date", "ipv4"])},
        {"type": "integer", "minimum": low, "maximum": low + 30, "multipleOf": chance.randint(1, 7)},
        {"type": "number", "exclusiveMinimum": low, "maximum": low + 0.5},
        {"type": ["boolean", "null"]},
        {
            "enum": chance.sample(
                ["</think>", "<think>", "<tool_call>", "</s>", '"\\\n', "日本", 1.5, None], 3
            )
        },
    ]
    if not depth or chance.random() < 0.2:
        return chance.choice(leaves)
    inner = {name: random_schema(chance, depth - 1) for name in chance.sample(["a", "b c", "é", "type"], 2)}
    required, closed = chance.sample(list(inner), chance.randint(0, 2)), chance.random() < 0.8
    record = {"type": "object", "properties": inner, "required": required, "additionalProperties": not closed}
    array = {"type": "array", "items": next(iter(inner.values())), "minItems": 1, "maxItems": 3}
    return chance.choice([record, record, array, {"anyOf": [*inner.values()]}])


def test_every_reply_to_a_random_schema_validates_or_ends_with_length(rough):
    reasons = []
    for seed in range(24):
        chance = random.Random(seed)
        schema = random_schema(chance, 2)
        options = {
            "n": 4,
            "seed": seed,
            "max_tokens": 48,
            "logit_bias": CLOSERS | {"0": chance.choice([0, 100])},
        }
        options |= {"stop": chance.choice([None, None, None, ['"', "1"]]), **held_to(schema)}
        for choice in rough.ask(**options).choices:
            reasons.append(choice.finish_reason)
            if choice.finish_reason != "length":
                checker = jsonschema.FormatChecker(["ipv4"])
                jsonschema.validate(json.loads(choice.message.content), schema, format_checker=checker)
    assert set(reasons) == {"stop", "length"} and reasons.count("stop") > len(reasons) / 2


def test_the_official_client_parses_a_pydantic_model_streamed_or_not(rough):
    asked = {"model": "rough", "messages": user("Hi"), "response_format": Order, "seed": 1}
    order = rough.client.chat.completions.parse(**asked).choices[0].message.parsed
    with rough.client.chat.completions.stream(**asked) as stream:
        assert isinstance(order, Order) and stream.get_final_completion().choices[0].message.parsed == order
    with pytest.raises(openai.LengthFinishReasonError):
        rough.client.chat.completions.parse(**asked, max_tokens=3)


def test_a_format_takes_the_place_of_the_models_own_output(taught, monkeypatch):
    monkeypatch.setattr(taught.model, "output", OutputSpec(("a</think>b",), reasoning=True))
    assert taught.text() == taught.streamed("Greet").choices[0].message.content == "a</think>b"
    assert taught.text(response_format={"type": "text"}) == GREETING
    assert taught.text(response_format={"type": "json_object"}, logit_bias=bias("{}", 100)) == "{}"
    message = taught.ask("2+2?", **held_to({"const": 4})).choices[0].message
    assert (message.reasoning_content, message.content) == ("Add them.", "4")
    assert taught.ask(stop="b").choices[0].finish_reason == "length"
    assert taught.ask("Oslo?", tools=TOOLS).choices[0].message.tool_calls[0].function.name == "sky"
    assert taught.text(tools=TOOLS, logit_bias=bias("<", -100), **held_to({"const": 4})) == "4"


def test_a_stuck_answer_ends_with_length(rough, monkeypatch):
    monkeypatch.setattr(sampling, "_forbidden", lambda answers, size: [[True] * size] * len(answers))
    for temperature in (0, 1):
        assert rough.ask(**held_to({}), temperature=temperature).choices[0].finish_reason == "length"


def test_a_bad_schema_is_named_and_no_reference_is_fetched(rough):
    with socket.create_server(("127.0.0.1", 0)) as host:
        remote = {"$ref": f"http://127.0.0.1:{host.getsockname()[1]}/a.json"}
        nested = {"properties": {"a": remote}}
        for schema, cause in ((UNIQUE, "uniqueItems"), ({"required": 1}, "required"), (nested, "a.json")):
            tool = {"type": "function", "function": {"name": "set", "strict": True, "parameters": schema}}
            for options in (held_to(schema), {"tools": [tool]}):
                with pytest.raises(openai.BadRequestError, match=cause) as raised:
                    rough.ask(**options)
                assert raised.value.param in options
        host.setblocking(False)
        with pytest.raises(BlockingIOError):
            host.accept()


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "Item"}}])
def test_a_required_call_of_strict_tools_is_valid_from_any_model(rough, choice):
    def tool(name):
        parameters = {"properties": {"n": {"const": name}}, "required": ["n"], "additionalProperties": False}
        return {"type": "function", "function": {"name": name, "parameters": parameters, "strict": True}}

    tools = [tool("Order"), tool("Item")]
    options = {"tools": tools, "tool_choice": choice, "parallel_tool_calls": False, "logit_bias": {"0": 100}}
    choices = rough.ask(**options, n=8, seed=0).choices
    calls = [call.function for own in choices for call in own.message.tool_calls]
    assert {own.finish_reason for own in choices} == {"tool_calls"} and len(calls) == 8
    assert all(json.loads(call.arguments) == {"n": call.name} for call in calls)
    assert {call.name for call in calls} == ({"Order", "Item"} if choice == "required" else {"Item"})


def test_what_no_grammar_holds_is_checked_afterwards():
    parameters = {"properties": {"price": {"type": "number", "multipleOf": 0.01}}}
    tools = [{"type": "function", "function": {"name": "set", "parameters": parameters, "strict": True}}]
    check = ReplyCheck(form := ReplyForm(template_of("lfm2_2_5")), None, tools)

    def fault(call):
        return check.call_fault(
            form.parts(f"<|tool_call_start|>[{call}]<|tool_call_end|>", False, tools, True)
        )

    assert fault("set(price=19.99)") is None and check.call_fault(Parts(content="Hi")) is None
    assert "at `price`" in fault("set(price='x')") and "not among" in fault("set(), get()")
    assert "did not write a valid one" in fault("set(price")


def test_predict_and_an_evaluation_hold_calls_and_name_a_bad_tool(project, in_process):
    def row(parameters, asked="Oslo?", **reply):
        tools = [{"type": "function", "function": {"name": "sky", "parameters": parameters}}]
        return {"messages": [*user(asked), {"role": "assistant", "content": ""} | reply], "tools": tools}

    call = {"type": "function", "function": {"name": "sky", "arguments": {"at": "Oslo"}}}
    given, changed = ({"properties": {"at": {"enum": [at]}}, "required": ["at"]} for at in ("Oslo", "Olso"))
    plain = {"messages": [*user("Hi"), {"role": "assistant", "content": "yes"}]}
    project.write("data/a.jsonl", [row(given, tool_calls=[call]), plain])
    project.write("test.jsonl", [row(changed, content="yes"), plain, row(UNIQUE, content="yes")])
    project.write("scored.jsonl", [row(given, "Bern?", content="no"), row(UNIQUE, "Rome?", content="no")])
    project.recipe(
        model={"name": str(tiny.save(project.path / "base", max_position_embeddings=512))},
        adapter=None,
        output={"labels": ["yes", "no"], "tool_calls": True},
        train={"steps": 30, "batch_size": 2, "learning_rate": 0.01},
        evaluation=[{"source": "scored.jsonl", "metric": "labels"}],
    )
    fault = "the schema of the strict tool `sky` asks for"
    with pytest.raises(UserError, match=f"scored.jsonl, row 2: {fault}"):
        project.build(asset="evaluation")
    predict = "predict", "default", "test.jsonl", "--output", "out.jsonl"
    assert f"3: {fault}" in project.command(*predict, status=1)
    project.command(*predict, "--allow-bad-rows")
    called, labelled, _ = json_lines(project.path / "out.jsonl")
    assert called["prediction_tool_calls"] == [{"name": "sky", "arguments": {"at": "Olso"}}]
    assert "confidence" not in called and labelled["prediction"] == "yes" and labelled["confidence"] > 0.5


@torch.no_grad()
def test_log_probabilities_are_plain_pefts_whatever_steers_the_choice(rough, trained):
    model, tokenizer = plain_rough(trained)
    prompt = tokenizer.apply_chat_template(user("Hi"), add_generation_prompt=True)["input_ids"]
    by_bytes = {bytes(rough.model.format.token_bytes(token)): token for token in range(len(tokenizer))}
    steering = {"temperature": 1.5, "seed": 2, "logit_bias": CLOSERS, "frequency_penalty": 1, "n": 2}
    for options in ({}, steering | held_to({"type": "string", "minLength": 9})):
        options |= {"logprobs": True, "top_logprobs": 3, "max_tokens": 14}
        whole, streamed = rough.ask("Hi", **options), rough.streamed("Hi", **options)
        for choice in (*whole.choices, *streamed.choices):
            entries = choice.logprobs.content
            ids = [by_bytes[bytes(entry.bytes)] for entry in entries]
            assert len(ids) > 5 and tokenizer.decode(ids, skip_special_tokens=True) == choice.message.content
            expected = model(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 :].log_softmax(1)
            for entry, token, row in zip(entries, ids, expected, strict=False):
                assert entry.logprob == pytest.approx(row[token].item(), abs=1e-4)
                top = {by_bytes[bytes(rival.bytes)]: rival.logprob for rival in entry.top_logprobs}
                values, likeliest = row.topk(3)
                assert top == pytest.approx(
                    dict(zip(likeliest.tolist(), values.tolist(), strict=True)), abs=1e-4
                )
    assert rough.ask(max_tokens=1).choices[0].logprobs is None


@pytest.mark.parametrize(("asked", "content"), [("Greet", GREETING), ("2+2?", "Four")])
def test_the_bytes_of_the_log_probabilities_spell_the_content_alone(taught, asked, content):
    for reply in (taught.ask(asked, logprobs=True), taught.streamed(asked, logprobs=True)):
        entries = reply.choices[0].logprobs.content
        assert b"".join(bytes(entry.bytes) for entry in entries).decode() == content
        assert not any(entry.top_logprobs for entry in entries)
