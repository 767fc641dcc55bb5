"""One answer, written in many ways on each template that reasons, has one score as a metric and a reward."""

import json
import random
import re
from contextlib import suppress
from types import SimpleNamespace

import pytest

from lm_assets.agents.players import Limits, SingleTurn
from lm_assets.agents.scoring import Scorer
from lm_assets.agents.trajectory import Attempt
from lm_assets.data.corpus import write_records
from lm_assets.data.dataset.index import Prompt
from lm_assets.data.limits import BadRow
from lm_assets.data.records.record import Record
from lm_assets.data.redaction.redactor import Redactor
from lm_assets.data.rejections import Rejections
from lm_assets.data.tokenizing.chat_template import ChatTemplate
from lm_assets.data.tokenizing.thoughts import Thoughts
from lm_assets.errors import UserError
from lm_assets.evaluation.questions import Prompter
from lm_assets.evaluation.rewards import Reward
from lm_assets.evaluation.scores import score_prediction
from lm_assets.recipe.schema import Evaluation, Objective
from lm_assets.worker.job import PREDICTIONS, QUESTIONS, PredictTask, RunFolder
from lm_assets.worker.tasks import predict
from lm_assets_tests.data.serving import TRL, Served, markers
from lm_assets_tests.project import json_lines

METRICS = ("gsm8k", "math")
SEPARATORS = {"text": ["", ",", "\u202f", " "], "latex": ["", ",", "{,}", r"\,", r",\!"]}
SIGNS = {"text": ["-", "\u2212", "\u2013"], "latex": ["-", "\u2212"]}
NUMBERS = {
    "text": ["{sign}{n}", "{sign}{n}.00", "{sign}${n}", "${sign}{n}", "{sign}{n} dollars"],
    "latex": ["{sign}{n}", r"{sign}\${n}", r"{sign}{n} \text{{ eggs}}", r"\mathbf{{{sign}{n}}}"],
}
WRAPPERS = {
    "text": ["{}", "**{}**", "*{}*", "__{}__", "`{}`"],
    "latex": [
        "${}$",
        r"\({}\)",
        r"$\boxed{{{}}}$",
        r"\boxed{{{}}}",
        "\n\\[\n\\boxed{{{}}}\n\\]\n",
        "**${}$**",
    ],
}
ENDINGS = [
    "#### {}",
    "The answer is: {}",
    "So the answer is {}.",
    "**Final Answer:** {}",
    "### Final answer\n\n{}",
    "#### Answer\n{}\n\nI hope that helps.",
    "In the end she has {}.",
]
WORKING = [
    "",
    "#### Step 1: the start\nIt is {}, for now.\n\n#### Step 2\n",
    "### 1. Working\nWe get **{}** at first, and $2 + 3 = 5$.\n\n",
    "1. Take ${}.\n2. Go on.\n\n",
]
THOUGHTS = ["The answer is: {}. No, wait.", r"Perhaps \boxed{{{}}}.", "#### {}"]


def written(rng, value, decoy):
    kind = rng.choice(["text", "latex"])
    sign = rng.choice(SIGNS[kind]) if value < 0 else rng.choice(["", "", "+"])
    digits = f"{abs(value):,}".replace(",", rng.choice(SEPARATORS[kind]))
    number = rng.choice(WRAPPERS[kind]).format(rng.choice(NUMBERS[kind]).format(sign=sign, n=digits))
    return (rng.choice(WORKING).format(decoy) + rng.choice(ENDINGS).format(number)).strip()


def cases(rng, count):
    """A reference, a reply and its score. Where the answer is wrong, the right one is in the working."""
    for at in range(count):
        value = rng.choice([-1, 1]) * rng.choice([rng.randint(6, 99), rng.randint(1_001, 9_999_999)])
        near = rng.choice(
            [-value, value + 1, value * 1000, int(f"{value:,}".split(",")[0]) + (abs(value) < 100)]
        )
        said, decoy = (value, near) if at % 2 else (near, value)
        reply = {"role": "assistant", "content": written(rng, said, decoy)}
        thought = {"reasoning_content": rng.choice(THOUGHTS).format(decoy)} if at % 4 < 3 else {}
        yield f"#### {value}", reply | thought, at % 2


def reasons(name):
    with suppress(BadRow, UserError):  # Some take only typed parts.
        return Thoughts.of(ChatTemplate(TRL[name].read_text(), {"eos_token": "</s>"}, markers(name))).known


@pytest.mark.parametrize("metric", METRICS)
def test_a_thousand_writings_are_read_as_a_reader_would(metric):
    for reference, reply, right in cases(random.Random(metric), 1000):
        assert Reward(metric)(Prompt([], [], reference, {}, "a", 1), reply["content"]) == right, reply


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] * ("_v" in name or "training" in name))
        for name in filter(reasons, TRL)
    ],
)
def test_each_writing_scores_alike_as_a_metric_and_a_reward(name, tmp_path, monkeypatch):
    source = TRL[name].read_text()
    switches = re.findall(
        r"(?<![.\w'\"])((?:enable_)?thinking) is (?:not )?(?:un)?defined|(enable_thinking)", source
    )
    served = Served(source, {"".join(switch): True for switch in switches})
    tokenizer, metric = served.tokenizer, METRICS[len(name) % 2]
    script, prompts, records, expected = {}, [], [], []

    def add(reference, tokens, stop, right):
        asked = [{"role": "user", "content": f"Sum {len(prompts)}?"}]
        script[tuple(ids := served.encoder.prompt(asked)[1])] = tokens, stop
        prompts.append(Prompt(ids, asked, reference, {}, "sums", len(prompts)))
        record = Record(messages=[*asked, {"role": "assistant", "content": reference}])
        records.append({"row": len(records), **record.stored()})
        expected.append(right)

    for reference, reply, right in cases(random.Random(name), 8):
        if thought := reply.get("reasoning_content"):
            reply = {"role": "assistant", "content": f"<think>\n{thought}\n</think>\n\n{reply['content']}"}
        ((*tokens, stop), *_), *others = served.stretches([{"role": "user", "content": "Sum?"}, reply])
        assert not others and (thought or "") in tokenizer.decode(tokens)
        add(reference, tokens, stop, right)
        if thought and not right:  # Cut off within the thought, just after it has named the right answer.
            end = next(end for end in range(len(tokens)) if thought in tokenizer.decode(tokens[:end]))
            add(reference, tokens[:end], None, 0)

    def write(answers, on_done=lambda _: None):
        for answer in answers:
            answer.tokens, answer.stop = script[tuple(answer.request.prompt)]
            on_done(answer)

    sampler = SimpleNamespace(write=write, stops=[], close=lambda: None)
    player = SingleTurn(sampler, tokenizer, Limits(256, 10_000, 1))
    rollouts = player.play([Attempt(prompt, (), ()) for prompt in prompts])
    Scorer(Objective(type="grpo"), [Reward(metric)]).score(rollouts)
    assert [rollout.rewards[metric] for rollout in rollouts] == expected

    write_records(tmp_path, records, Redactor())
    prompter = Prompter(Evaluation(metric=metric, max_new_tokens=500), served.encoder, 10_000)
    questions = list(prompter.questions(tmp_path, None, Rejections(tmp_path, "sums", 0)))
    for question in questions:
        tokens, stop = script[tuple(question["asks"]["ids"])]
        question["asks"] |= {"room": len(tokens)} if stop is None else {}
    (tmp_path / QUESTIONS).write_text("".join(json.dumps(question) + "\n" for question in questions))
    monkeypatch.setattr(predict, "stored_model_sampler", lambda *_: sampler)
    task = PredictTask(None, tmp_path, RunFolder(tmp_path, None), "")
    job = SimpleNamespace(task=task, output=tmp_path, load_tokenizer=lambda: tokenizer)
    predict.run(job, SimpleNamespace(device=SimpleNamespace(type="cpu")), print)
    rows = zip(questions, json_lines(tmp_path / PREDICTIONS), strict=True)
    assert [score_prediction(metric, *row)["right"] for row in rows] == expected
