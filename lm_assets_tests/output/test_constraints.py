"""A constrained reply, under the chat templates that models have."""

from itertools import product
from pathlib import Path

import pytest
import trl

from lm_assets.data.output.spec import OutputSpec
from lm_assets.inference.constraints import Constraints
from lm_assets.inference.generating import stop_tokens
from lm_assets.inference.generator import Generator
from lm_assets.inference.reply_form import Parts, ReplyForm
from lm_assets.inference.reply_reader import ReplyReader
from lm_assets.inference.sampling import Request, SamplingParams
from lm_assets_tests import tiny
from lm_assets_tests.inference.test_reply_form import SOURCES, TOOLS, template_of

LABELS = ("no", "not sure", "日本", 'a "b"\\', "</s>")
QWEN_CALL = "<tool_call>\n<function=now>\n</function>\n</tool_call>"
MARKERS = [
    "<think>",
    "</think>",
    "<|channel|>",
    "<|message|>",
    "<|end|>",
    "<|start|>",
    "<|return|>",
    "<|eot_id|>",
]


@pytest.mark.parametrize(
    ("name", "added"),
    [*product(["qwen2_5", "qwen3", "gptoss", "llama3"], [False, True]), ("deepseekv3", True)],
)
def test_a_random_model_gives_a_label_after_whatever_its_template_puts_first(name, added):
    tokenizer = tiny.tokenizer(
        template=(Path(trl.__file__).parent / f"chat_templates/{name}.jinja").read_text()
    )
    tokenizer.add_tokens(MARKERS[0 if added else 2 :], special_tokens=True)
    model, reader = tiny.model("llama", vocab_size=600).eval(), ReplyReader(tokenizer)
    stops = stop_tokens(model, tokenizer, conversations=True)
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], add_generation_prompt=True)[
        "input_ids"
    ]
    opened = reader.opens_thought(prompt)
    held = Constraints(tokenizer, reader.form, stops).of(OutputSpec(LABELS), opened)
    closing = SamplingParams(
        logit_bias={tokenizer.get_added_vocab().get(end, 0): 5 for end in ("</think>", "<|end|>")}
    )
    requests = [Request(prompt[-20:], 80, 1.0, (seed,), closing, held) for seed in range(24)]
    answers = [a for a in Generator.of(model, stops, 200).answer(requests) if a.stop is not None]
    labels = {reader.read(answer.tokens, opened, None, False).content for answer in answers}
    assert len(labels) > 2 and labels <= set(LABELS)


@pytest.mark.parametrize("reasoning", [False, True])
def test_a_thought_in_plain_text_may_come_first_only_if_training_had_one(reasoning):
    tokenizer = tiny.tokenizer(
        template=(Path(trl.__file__).parent / "chat_templates/qwen3.jinja").read_text()
    )
    held = Constraints(tokenizer, ReplyReader(tokenizer).form, [0]).of(
        OutputSpec(LABELS, reasoning=reasoning), False
    )

    def allowed(text):
        return held.start.deep_copy().consume_tokens([*tokenizer.encode(text), 0])

    assert allowed("<think>\nHm, <b>.\n</think>\n\nno") == reasoning
    assert allowed("<think>\n\n</think>\n\nno") and not allowed("<think>\nHm.\n</think>\n\nyes")


def test_a_label_may_use_a_token_that_the_recipe_has_added():
    tokenizer = tiny.tokenizer(template=SOURCES["chatml"].read_text())
    tokenizer.add_tokens(["<spam>"])
    held = Constraints(tokenizer, ReplyReader(tokenizer).form, [3]).of(OutputSpec(("<spam>", "ok")), False)
    assert held.start.deep_copy().consume_tokens([*tokenizer.encode("<spam>"), 3])


@pytest.mark.parametrize("answer", ["<think>a", "a</think>b", "<tool_call>", f'"{QWEN_CALL}"'])
@pytest.mark.parametrize("thought", ["", "Hm."])
def test_an_answer_that_spells_a_marker_stays_whole(answer, thought):
    form = ReplyForm(template_of("qwen3_coder"))
    text = f"<think>\n{thought}\n</think>\n\n" * bool(thought) + answer
    for spec in [OutputSpec((answer, "b")), *[OutputSpec(schema={})] * (not answer.startswith("<think>"))]:
        assert form.parts(text, False, TOOLS, True, spec) == Parts(thought, answer)
        so_far = [form.parts(text[:end], False, TOOLS, False, spec) for end in range(len(text) + 1)]
        assert all(answer.startswith(own.content) and thought.startswith(own.reasoning) for own in so_far)
