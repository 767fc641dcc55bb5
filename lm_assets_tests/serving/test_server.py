"""The server, through the official client."""

import json
import os
import re
import signal
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from threading import Event

import httpx
import openai
import pytest
import torch
from transformers import AutoTokenizer

from lm_assets.serving import chat_model, following
from lm_assets.serving.access import KEY_VARIABLE
from lm_assets.serving.following import Following
from lm_assets.store.shared import open_store
from lm_assets_tests import tiny
from lm_assets_tests.project import BIN
from lm_assets_tests.serving.lessons import CALL, GREETING, LESSONS, TOOLS, plainly, user
from lm_assets_tests.serving.running import point_tag, serving

pytestmark = pytest.mark.filterwarnings("ignore")

ENDLESS = {"logit_bias": {"0": -100}, "max_tokens": 400}


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def gist(response):
    return [(own.message.content, own.finish_reason) for own in response.choices], response.usage.total_tokens


def test_a_plain_reply_follows_the_prompt_of_training_and_names_its_model(taught, trained):
    parts = [{"type": "text", "text": "Gr"}, {"type": "text", "text": "eet"}]
    reply, example = taught.ask(user(parts)), trained.examples()[0]
    assert gist(reply)[0] == [(GREETING, "stop")]
    assert reply.usage.prompt_tokens == example["loss_mask"].index(1)
    assert reply.usage.completion_tokens == sum(example["loss_mask"])
    assert reply.system_fingerprint == trained.results["default"].fingerprint
    assert [own.id for own in taught.client.models.list()] == [taught.client.models.retrieve("default").id]


@pytest.mark.parametrize(
    "options, text, finish",
    [
        ({}, GREETING, "stop"),
        ({"stop": " END"}, "Grüß 世界 🙂", "stop"),
        ({"stop": ["界 🙂", "it"]}, "Grüß 世", "stop"),
        ({"stop": ["ENDING", "it is"]}, GREETING, "stop"),
        ({"max_completion_tokens": 2}, "Gr", "length"),
    ],
)
def test_a_stream_is_whole_across_split_characters_and_stop_strings(taught, options, text, finish):
    assert gist(plain := taught.ask(**options))[0] == [(text, finish)]
    assert gist(taught.streamed("Greet", **options)) == gist(plain)


def test_reasoning_comes_apart_from_the_answer(taught):
    for reply in (taught.ask("2+2?", stop="\n"), taught.streamed("2+2?")):
        message = reply.choices[0].message
        assert (message.reasoning_content, message.content) == ("Add them.", "Four")
    cut = taught.ask("2+2?", max_tokens=12).choices[0].message
    assert cut.content == "" and cut.reasoning_content
    assert taught.ask([*user("2+2?"), cut, *user("Greet")], max_tokens=1).usage.completion_tokens == 1


@pytest.mark.parametrize("choice", ["auto", "required", {"type": "function", "function": {"name": "sky"}}])
def test_a_tool_is_called_and_its_result_is_used(taught, trained, choice):
    options = {"tools": TOOLS, "tool_choice": choice}
    for reply in (taught.streamed("Oslo?", **options), taught.ask("Oslo?", **options)):
        (call,) = (message := reply.choices[0].message).tool_calls
        assert {"name": call.function.name, "arguments": json.loads(call.function.arguments)} == CALL[
            "function"
        ]
        assert not message.content and reply.choices[0].finish_reason == "tool_calls"
    result = {"role": "tool", "tool_call_id": call.id, "content": "rain"}
    reply = taught.ask([*user("Oslo?"), message, result], tools=TOOLS)
    tokenizer = AutoTokenizer.from_pretrained(trained.results["default"].path)
    prompt = tokenizer.apply_chat_template(LESSONS[2]["messages"][:-1], TOOLS, add_generation_prompt=True)
    assert (reply.choices[0].message.content, reply.usage.prompt_tokens) == ("Wet", len(prompt["input_ids"]))


def test_tool_choice_is_obeyed_or_fails_aloud(taught):
    reply = taught.ask("Oslo?", tools=TOOLS, tool_choice="none", max_tokens=60)
    assert gist(reply) == gist(taught.ask("Oslo?", max_tokens=60)) and not reply.choices[0].message.tool_calls
    with pytest.raises(openai.BadRequestError, match="did not write a valid one"):
        taught.ask(tools=TOOLS, tool_choice="required", logit_bias={"0": 100})


def test_sampling_parameters_take_effect(rough, trained):
    def text(**options):
        return rough.text(**{"max_tokens": 12} | options)

    greedy = plainly(trained, user("Greet"), 12)
    assert text() == text(temperature=1e-30) == text(temperature=2, top_p=0.0001) == greedy
    assert text(seed=-1) == text(seed=-1, temperature=1) not in (text(seed=2), greedy)
    assert text(temperature=1) != text(temperature=1)
    several = rough.ask(n=3, seed=1, max_tokens=12)
    assert len({own.message.content for own in several.choices}) == 3
    assert gist(rough.streamed("Greet", n=3, seed=1, max_tokens=12)) == gist(several)
    bias = {str(tiny.tokenizer().convert_tokens_to_ids(letter)): 100 for letter in "xy"}
    assert text(logit_bias=dict([*bias.items()][:1])) == "x" * 12
    assert abs(text(logit_bias=bias, frequency_penalty=2, max_tokens=40).count("x") - 20) < 3
    neutral = {"logprobs": False, "user": "me", "store": False, "response_format": {"type": "text"}}
    assert text(**neutral, n=1, top_p=1, presence_penalty=0, stop=None, tools=[], stream=False) == greedy


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 3},
        {"temperature": "hot"},
        {"max_tokens": 0},
        {"max_tokens": 3, "max_completion_tokens": 4},
        {"n": 0},
        {"stop": [""]},
        {"top_logprobs": 2},
        {"top_logprobs": 21, "logprobs": True},
        {"logit_bias": {"512": 1}},
        {"response_format": {"type": "json_schema"}},
        {"reasoning_effort": "low"},
        {"tool_choice": "required"},
        {"tools": [{"type": "custom"}]},
        {"tools": [{"type": "function", "function": {"name": "sky", "strict": "yes"}}]},
        {"messages": []},
        {"messages": [{"role": "wizard", "content": "Hi"}]},
        {"messages": [{"role": "user"}]},
        {"messages": user([{"type": "image_url", "image_url": {"url": "data:,"}}])},
    ],
)
def test_a_bad_parameter_is_named(taught, options):
    with pytest.raises(openai.BadRequestError) as raised:
        taught.ask(**options, stream=True)
    assert raised.value.param.startswith(next(iter(options)))


def test_other_bad_requests_get_their_usual_errors(taught):
    with pytest.raises(openai.NotFoundError, match="has the model `default`"):
        taught.ask(model="gpt-4o")
    with pytest.raises(openai.NotFoundError, match="/v1/chat/completions"):
        taught.client.embeddings.create(model="default", input="a")
    for body in (b"{", b"[]", b"\xff", b"[" * 100_000, rb'{"model": "\ud800"}'):
        response = httpx.post(f"{taught.url}/chat/completions", content=body)
        assert (response.status_code, response.json()["error"]["type"]) == (400, "invalid_request_error")


@pytest.mark.parametrize("size, tokenized", [(600, True), (900_000, False), (5_000_000, False)])
def test_too_long_a_request_is_refused_without_the_model_or_all_of_its_tokens(trained, size, tokenized):
    with serving(trained, "rough", width=1) as own, own.paused() as passes:
        own.ask(stream=True)
        until(lambda: passes)
        with pytest.raises(openai.BadRequestError) as raised:
            own.ask("¤" * (size // 2))
        assert raised.value.code == "context_length_exceeded"
        assert ("more than" not in raised.value.message) == tokenized


def test_an_answer_ends_with_the_context(rough):
    reply = rough.ask("¤" * 240, **ENDLESS)
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (512, "length")


@pytest.mark.parametrize("kind", ["llama", "bf16", "lfm2"])
def test_eight_clients_at_once_get_what_they_would_alone(trained, monkeypatch, kind):
    if kind != "llama":
        model = tiny.model("lfm2") if kind == "lfm2" else tiny.model("llama").bfloat16()
        tokenizer = AutoTokenizer.from_pretrained(trained.results["rough"].path)
        monkeypatch.setattr(chat_model, "load_trained", lambda *_: (model.eval(), tokenizer))
    asks = [{"messages": "Order " * n + str(n), "temperature": n % 2, "seed": n} for n in range(8)]
    with serving(trained, "rough") as own, ThreadPoolExecutor(8) as pool:
        alone = [own.text(**ask, max_tokens=16) for ask in asks]
        with own.paused() as passes:
            streams = [*pool.map(lambda ask: own.ask(**ask, max_tokens=16, stream=True), asks)]
        assert ["".join(c.choices[0].delta.content or "" for c in stream) for stream in streams] == alone
        assert len(passes) <= (32 if kind == "lfm2" else 20) and len(set(alone)) == 8
        assert own.model.generator.network.model.dtype == torch.float32
    assert kind != "llama" or alone[::2] == [plainly(trained, user(a["messages"]), 16) for a in asks[::2]]


@pytest.mark.parametrize("stream", [True, False])
def test_the_queue_is_bounded_and_a_client_that_leaves_frees_its_place(trained, stream):
    body = json.dumps({"model": "rough", "messages": user("Hi"), "stream": stream} | ENDLESS)
    request = f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
    with serving(trained, "rough", width=1, queue=1) as own:
        with own.paused() as passes:
            clients = [socket.create_connection(own.listener.getsockname()) for _ in range(2)]
            for client in clients:
                client.sendall((request + body).encode())
            until(lambda: passes and own.server.taken == 2)
            with pytest.raises(openai.RateLimitError):
                own.ask()
            for client in clients:
                client.close()
            until(lambda: not own.server.taken)
            last = own.ask(max_tokens=1, stream=True)
        assert [*last][-1].choices[0].finish_reason == "length"
        assert len(passes) == 2 and not own.log


def test_a_failed_pass_fails_only_the_requests_in_it(trained):
    with serving(trained, "default") as own:
        layer = own.model.generator.network.model.get_input_embeddings()
        with layer.register_forward_pre_hook(lambda *_: 1 / 0):
            with pytest.raises(openai.InternalServerError, match="ZeroDivisionError"):
                own.ask()
            with pytest.raises(openai.APIError, match="ZeroDivisionError"):
                [*own.ask(stream=True)]
        faults = iter([False] * 5 + [True])

        def short_of_memory(*_):
            if next(faults, False):
                raise torch.OutOfMemoryError

        with layer.register_forward_pre_hook(short_of_memory):
            assert gist(own.streamed("Greet")) == gist(own.ask())


def test_a_stream_carries_on_when_memory_runs_out_and_only_what_cannot_fit_fails(trained):
    with serving(trained, "default") as own:
        model, passes = own.model.generator.network.model, []

        def short_of_memory(_, ids, output):
            passes.append(ids[0].numel())
            if len(passes) == 4 or passes[-1] > 60:
                raise torch.OutOfMemoryError

        def as_rounding_might(_, __, logits):  # A second attempt would begin with another word.
            if len(passes) > 4 and passes[-1] == passes[0]:
                logits[..., 9] += 100

        model.get_input_embeddings().register_forward_hook(short_of_memory)
        with model.lm_head.register_forward_hook(as_rounding_might):
            assert own.streamed("Greet").choices[0].message.content == GREETING
        assert passes[4] == passes[0] + 2 and passes.count(passes[0]) == 1
        with own.paused():
            large, small = own.ask("¤" * 100, stream=True), own.ask(stream=True)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in small) == GREETING
        with pytest.raises(openai.APIError, match="Memory cannot hold one conversation"):
            list(large)


@pytest.mark.slow
def test_no_request_waits_for_a_retry_and_a_model_that_does_not_fit_gets_none(trained, monkeypatch):
    first, log, released = point_tag(trained, "default", "live"), [], Event()
    served, attempts = Following(open_store(trained.path), "live", 1, log.append), []

    def load(*arguments, **options):
        attempts.append(arguments)
        if len(attempts) != 2:
            raise OSError("The store is away.") if len(attempts) == 1 else torch.OutOfMemoryError
        assert released.wait(120)
        return chat_model.ChatModel(*arguments, **options)

    monkeypatch.setattr(following, "ChatModel", load)
    monkeypatch.setattr(following, "_RETRY_SECONDS", 0)
    second = point_tag(trained, "rough", "live")
    assert {served.current().fingerprint for _ in range(4)} == {first}
    released.set()
    until(lambda: served.current().fingerprint == second)
    point_tag(trained, "default", "live")
    assert {served.current().fingerprint for _ in range(4)} == {second}
    assert len(attempts) == 3 and len(log) == 3 and "restart" in log[2]


def test_moving_the_tag_changes_the_model_and_drops_no_request(trained, monkeypatch):
    tag = partial(point_tag, trained, tag="live")
    first = tag("default")
    with serving(trained, "live") as own:
        with own.paused():
            running, second = own.ask(stream=True), tag("rough")
            reply = own.ask(max_tokens=8)
        assert reply.system_fingerprint == second
        assert reply.choices[0].message.content == plainly(trained, user("Greet"), 8)
        chunks = [*running]
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == GREETING
        assert {chunk.system_fingerprint for chunk in chunks} == {first}
        monkeypatch.setattr(following, "ChatModel", lambda *_, **__: 1 / 0)
        tag("default")
        assert {own.ask(max_tokens=1).system_fingerprint for _ in range(2)} == {second}
        assert [line[:13] for line in own.log] == ["`live` is now", "Still serving"]


def test_without_a_key_no_web_page_and_no_other_machine_gets_in(taught, trained, monkeypatch):
    for headers in ({"Origin": "https://a.example"}, {"Host": "a.example"}, {"Sec-Fetch-Site": "cross-site"}):
        with pytest.raises(openai.PermissionDeniedError):
            taught.ask(extra_headers=headers)
    monkeypatch.delenv(KEY_VARIABLE, raising=False)
    assert KEY_VARIABLE in trained.command("serve", "default", "--host", "0.0.0.0", status=1)


def test_a_port_in_use_gets_one_line(taught, trained):
    said = trained.command("serve", "default", "--port", str(taught.listener.getsockname()[1]), status=1)
    assert "already in use" in said and said.count("\n") == 1


@pytest.mark.slow
def test_the_command_serves_with_a_key_until_it_is_interrupted(trained):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "cwd": trained.path}
    command = [BIN / "lm-assets", "serve", "default", "--port", "0"]
    with subprocess.Popen(command, env=os.environ | {KEY_VARIABLE: "sesame"}, **options) as process:
        try:
            url = re.fullmatch(r"Serving `default`, the model \w{12}, at (\S+)\n", process.stdout.readline())[
                1
            ]
            assert httpx.get(url.replace("v1", "health"), timeout=120).json() == {"status": "ok"}
            with pytest.raises(openai.AuthenticationError):
                openai.OpenAI(base_url=url, api_key="barley").models.list()
            chat = openai.OpenAI(base_url=url, api_key="sesame").chat.completions
            assert chat.create(model="default", messages=user("Greet")).choices[0].message.content == GREETING
        finally:
            process.send_signal(signal.SIGINT)
        assert (process.stdout.read(), process.wait()) == ("Stopped.\n", 130)
