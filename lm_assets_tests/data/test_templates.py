"""On every template that TRL ships: train as it will be served, and drop nothing in silence."""

import random
import re
from contextlib import suppress
from functools import cache

import pytest

from lm_assets.data.limits import BadRow
from lm_assets.data.tokenizing import sequences
from lm_assets.data.tokenizing.chat_template import ChatTemplate
from lm_assets.data.tokenizing.tokenizer import TEMPLATE_NAMES, TEMPLATES, template_source
from lm_assets.errors import UserError
from lm_assets_tests.data.serving import TRL, Served, Writer, words


@cache
def served(name):
    return Served(TRL[name].read_text() if name in TRL else template_source(TEMPLATES, name))


def chat(turns, **options):
    w = Writer()
    return [message for _ in range(turns) for message in (w.say("user"), w.reply(**options))]


def conversations():
    w = Writer()
    return {
        "plain": (chat(1), None),
        "two turns": (chat(2), None),
        "system": ([{"role": "system", "content": "w1x"}, *chat(2)], None),
        "reasoning": (chat(2, thought="field"), None),
        "tagged reasoning": (chat(2, thought="tags"), None),
        "call": ([w.say("user"), *w.calling(1), w.reply()], w.tools()),
        "parallel calls": ([w.say("user"), *w.calling(2), w.reply()], w.tools()),
    }


def refusals(name):
    found = {}
    for kind, row in conversations().items():
        try:
            served(name).check(*row)
        except (BadRow, UserError) as refusal:
            found[kind] = str(refusal)
        except AssertionError as fault:
            raise AssertionError(f"{name} is wrong for: {kind}") from fault
    return found


@pytest.mark.slow
def test_no_template_is_silently_wrong_and_few_refuse_a_chat():
    refused = {name: refusals(name) for name in TRL}
    assert len(TRL) > 100
    assert sum("two turns" in own for own in refused.values()) <= 0.05 * len(TRL)
    assert all("`data." in reason for own in refused.values() for reason in own.values())
    assert not any(refused[name] for name in ("qwen3", "qwen3_5_think", "gptoss", "glm4moe", "gemma4_v5"))


@pytest.mark.parametrize("name", TEMPLATE_NAMES)
def test_built_in_templates_have_a_place_for_everything(name):
    assert refusals(name) == {}


def random_conversation(draw):
    w = Writer()
    thought = draw.choice([None, None, "field", "tags"])
    tools = w.tools() if draw.random() < 0.4 else None
    messages = [w.say("system")] if draw.random() < 0.3 else []
    for _ in range(draw.randint(1, 4)):
        messages.append(w.say("user"))
        for _ in range(draw.randint(0, 2) if tools else 0):
            options = {"thought": draw.choice([None, thought]), "text": draw.random() < 0.2}
            messages += w.calling(draw.choice([1, 1, 2, 3]), **options)
        messages.append(
            w.reply(draw.choice([None, thought])) | ({"weight": 0} if draw.random() < 0.2 else {})
        )
    return [*messages[:-1], messages[-1] | {"weight": 1}], tools


@pytest.mark.slow
def test_random_conversations_are_served_or_refused():
    draw, taken = random.Random(0), 0
    for name in draw.choices(sorted(TRL), k=300):
        with suppress(BadRow, UserError):
            served(name).check(*random_conversation(draw))
            taken += 1
    assert taken > 180


def test_the_judge_notices_a_reply_that_follows_another_prompt(monkeypatch):
    monkeypatch.setattr(ChatTemplate, "prompt", ChatTemplate.heading)
    with pytest.raises(AssertionError):
        Served(TRL["deepseek_r1_distill"].read_text()).check(chat(2))


@pytest.mark.parametrize("name", ["smollm2", "qwen3", "llama3_1", "phi3", "glm5_1_training"])
def test_a_chat_that_fits_one_sequence_is_what_apply_chat_template_gives(name):
    own, messages = served(name), chat(1 if "glm" in name else 3)
    ((ids, _),) = own.sequences(messages)
    assert ids.tolist() == own.tokenizer.apply_chat_template(messages, chat_template=own.source)["input_ids"]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("deepseek_r1_distill", "\n</think>\n\nw101x<｜end▁of▁sentence｜>"),  # noqa: RUF001
        ("glm4_7", "</think>w101x<|user|>"),
        ("nemotron_3_nano", "\n</think>\nw101x<|im_end|>"),
    ],
)
def test_a_thought_that_the_prompt_opens_is_closed_empty(name, expected):
    (trained,) = served(name).trained(chat(1))
    assert trained.lstrip("\n") == expected.lstrip("\n")


def test_a_template_with_no_end_token_gets_eos():
    source = "{% for m in messages %}{{ m.role }}: {{ m.content }}|{% endfor %}"
    source += "{{ 'assistant:' if add_generation_prompt }}"
    own = Served(source)
    own.check(chat(2))
    assert own.trained(chat(2)) == [" w101x|</s>", " w103x|</s>"]


def test_a_loss_is_found_though_the_same_text_is_elsewhere():
    source = TRL["qwen2_5"].read_text().replace('message.role == "tool"', "false")
    question, call, result, answer = conversations()["call"][0]
    with pytest.raises(
        BadRow, match=r"leaves out its tool results; set `data.allow_dropping: \[tool_results\]`"
    ):
        Served(source).sequences([question, call, result | {"content": question["content"]}, answer])


def test_a_loss_that_depends_on_the_text_is_found():
    with pytest.raises(BadRow, match="leaves out its assistant's text, or a part of it"):
        served("qwen3").sequences(
            [chat(1)[0], {"role": "assistant", "content": "Put <think> before </think> it"}]
        )


@pytest.mark.parametrize(
    ("name", "kind", "allowed"),
    [
        ("smollm2", "reasoning", ["reasoning"]),
        ("qwen3_5_nothink", "tagged reasoning", ["reasoning"]),
        ("gemma", "system", ["system"]),
        ("deepseekv3", "call", ["tools"]),
        ("gemma3", "call", ["tool_results", "tool_calls", "tools"]),
    ],
)
def test_each_refusal_names_the_key_that_lets_the_row_through(name, kind, allowed):
    (messages, tools), named = conversations()[kind], []
    for _ in allowed:
        with pytest.raises(BadRow) as refusal:
            Served(TRL[name].read_text(), allow_dropping=tuple(named)).sequences(messages, tools)
        named.append(re.search(r"allow_dropping: \[(\w+)\]", str(refusal.value))[1])
    assert named == allowed
    trained = Served(TRL[name].read_text(), allow_dropping=tuple(named)).trained(messages, tools)
    assert words(trained[-1]) == words(messages[-1]["content"])[-1:]


@pytest.mark.parametrize("name", ["smollm2", "qwen3", "gptoss", "deepseek_r1_distill", "glm4moe"])
def test_training_on_all_trains_each_text_once(name):
    messages = [
        {"role": "system", "content": "w1x"},
        *chat(3, thought="tags"),
        {"role": "user", "content": "w2x"},
    ]
    messages[3]["weight"] = messages[4]["weight"] = 0
    trained = Served(TRL[name].read_text(), train_on="all").trained(messages)
    assert words(trained) == words(messages[:3] + messages[5:])


@pytest.mark.parametrize("name", ["smollm2", "qwen3", "gptoss", "deepseek_r1_distill"])
def test_flagged_parts_are_not_trained(name):
    content = "<think>\nw1x w2x\n</think>\n\nw3x w4x w5x"
    flags = [[0, content.index(" w2x")], [content.index("w4x"), content.index(" w5x")]]
    replies = [
        ({"content": content, "untrained": flags}, ["w2x", "w3x", "w5x"]),
        ({"content": content, "untrained_reasoning": True}, ["w3x", "w4x", "w5x"]),
        ({"content": "w3x", "reasoning_content": "w1x", "untrained_reasoning": True}, ["w3x"]),
    ]
    for reply, expected in replies[: 2 if name == "smollm2" else 3]:
        messages = [chat(1)[0], {"role": "assistant"} | reply]
        assert words(served(name).trained(messages)) == expected
        unflagged = [messages[0], {key: own for key, own in messages[1].items() if "untrained" not in key}]
        assert (
            served(name).sequences(messages)[0][0].tolist()
            == served(name).sequences(unflagged)[0][0].tolist()
        )


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "qwen3_5_think", "glm5_3", "llama3_1"])
def test_long_conversations_follow_the_same_rules(name):
    w = Writer()
    turns = [[w.say("user"), *(w.calling(1) if n % 5 == 2 else []), w.reply()] for n in range(18)]
    served(name).check([w.say("system"), *(message for turn in turns for message in turn)], w.tools())


@pytest.mark.parametrize(
    "part",
    ["{{ loop.index }}", "{{ '!' if loop.revindex == 31 }}", "{{ '!' if messages | length == 19 }}"],
    ids=["numbers turns", "changes an old turn", "changes a prompt midway"],
)
def test_what_no_window_shows_is_still_noticed(part):
    turn = "<|im_start|>{{ m.role }}:{{ m.content }}<|im_end|>"
    prompt = "{{ '<|im_start|>assistant:' if add_generation_prompt }}"
    Served(
        "{% for m in messages %}{% if m.role == 'user' %}"
        + part
        + "{% endif %}"
        + turn
        + "{% endfor %}"
        + prompt
    ).check(chat(20))


@pytest.mark.parametrize("name", ["smollm2", "qwen3"])
def test_ten_times_the_turns_render_ten_times_the_messages(monkeypatch, name):
    rendered, render = [], ChatTemplate.render

    def counting(self, messages, *others, **options):
        rendered[-1] += len(messages)
        return render(self, messages, *others, **options)

    monkeypatch.setattr(ChatTemplate, "render", counting)
    for turns in (95, 950):
        rendered.append(0)
        assert len(served(name).encoder.conversations.with_targets(chat(turns), None)[0][0][1]) == turns
    assert rendered[1] < 11 * rendered[0]


def test_sequences_past_the_limit_are_refused(monkeypatch):
    monkeypatch.setattr(sequences, "_MOST_CHARACTERS", 5000)
    with pytest.raises(BadRow, match=r"limit of 5,000 characters.*last_turn"):
        served("qwen3_5_think").sequences(chat(30))


@pytest.mark.parametrize("thinking", [True, False])
@pytest.mark.parametrize("name", ["qwen3", "gemma4_v10", "glm4_7", "laguna", "nemotron_3_nano"])
def test_the_rules_hold_with_thinking_on_and_off(name, thinking):
    own, w = Served(TRL[name].read_text(), {"enable_thinking": thinking}), Writer()
    for thought in (None, "field", "tags") if thinking else (None,):
        turns = [w.say("user"), *w.calling(2, thought=thought), w.reply(thought), w.say("user"), w.reply()]
        own.check(turns, w.tools())
