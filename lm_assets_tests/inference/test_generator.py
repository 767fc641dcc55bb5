"""The generator, against transformers' own `generate` and the sampled distribution."""

import numpy as np
import pytest
import torch

from lm_assets.inference.generator import Generator
from lm_assets.inference.sampling import Answer, Request, next_tokens
from lm_assets.models import fallbacks
from lm_assets.models.network import Network
from lm_assets_tests import tiny

pytestmark = pytest.mark.filterwarnings("ignore")

CONTINUOUS = ("llama", "qwen3", "gemma2", "gpt2", "granite", "mixtral", "deepseek_v3", "gemma3", "gemma4")
PLAIN = ("bloom", "gpt_oss", "qwen3_next", "lfm2", "mamba2", "rwkv")
PROMPTS = [np.random.RandomState(n).randint(4, 500, n).tolist() for n in (11, 3, 1, 8, 3)]


def generator(model, stops=(0,), width=3):
    fallbacks.report_to(lambda _: None)
    return Generator(Network(model, "fp32", 128, None), stops, width)


def plainly(model, prompt, room, stops):
    ids = torch.tensor([prompt])
    options = {"do_sample": False, "max_new_tokens": room, "eos_token_id": stops, "pad_token_id": 0}
    return model.generate(ids, attention_mask=torch.ones_like(ids), **options)[0, len(prompt) :].tolist()


def whole(answer):
    return answer.tokens + ([] if answer.stop is None else [answer.stop])


def samples(prompts, seeds=range(4), room=12):
    return [Request(prompt, room, 1.0, (len(prompt), seed)) for prompt in prompts for seed in seeds]


@pytest.mark.parametrize("kind", [*CONTINUOUS, *PLAIN])
def test_greedy_answers_are_those_of_transformers(kind):
    model = tiny.model(kind, "eager").eval()
    stops = [plainly(model, PROMPTS[0], 4, None)[-1], plainly(model, PROMPTS[3], 2, None)[-1]]
    requests = [Request(prompt, 70 if kind == "llama" else 9) for prompt in [*PROMPTS, PROMPTS[-1]]]
    expected = [plainly(model, request.prompt, request.max_new_tokens, stops) for request in requests]
    assert [*map(whole, generator(model, stops).answer(requests))] == expected
    assert fallbacks.taken("continuous batching") == (kind in PLAIN)


def test_a_model_whose_cache_fails_is_recomputed():
    model = tiny.model("bloom").eval()
    expected = [plainly(model, prompt, 5, [0]) for prompt in PROMPTS]
    model.generate = lambda **_: 1 / 0
    assert [*map(whole, generator(model).answer([Request(prompt, 5) for prompt in PROMPTS]))] == expected
    assert "a full pass" in fallbacks.reasons()["continuous batching"]


@pytest.mark.parametrize("kind", ["mistral", "lfm2"])
def test_a_sample_depends_on_its_seed_and_not_on_its_batch(kind):
    own, requests = generator(tiny.model(kind), range(40), 64), samples(PROMPTS[:3])
    together = [*map(whole, own.answer(requests))]
    for own.batch_size, part in ((5, slice(None, None, -1)), (1, slice(1, None, 3))):
        assert [*map(whole, own.answer(requests[part]))] == together[part]
    assert len({*map(tuple, together)}) == len(requests) and len({*map(len, together)}) > 2


def test_a_prompt_is_computed_once_and_no_finished_answer_goes_on():
    own, passes = generator(model := tiny.model("llama"), range(60), 8), []
    own.answer([])
    model.get_input_embeddings().register_forward_hook(lambda _, ids, __: passes.append(ids[0].numel()))
    answers = own.answer(samples(PROMPTS[:4], room=20))
    lengths = [len(whole(answer)) for answer in answers]
    assert sum(passes) == sum(map(len, PROMPTS[:4])) + sum(lengths) - len(answers)
    assert len(passes) < max(lengths[:8]) + max(lengths[8:])


def test_running_out_of_memory_changes_no_sample():
    own, requests = generator(model := tiny.model("llama"), width=8), samples(PROMPTS[1:3])
    expected = [*map(whole, own.answer(requests))]

    def limit(_, ids):
        if ids[0].numel() > 4:
            raise torch.OutOfMemoryError

    model.get_input_embeddings().register_forward_pre_hook(limit)
    assert [*map(whole, own.answer(requests))] == expected
    assert fallbacks.taken("full batch of answers")


def test_tokens_are_drawn_as_often_as_their_tempered_probability():
    logits, count = torch.tensor([2.0, -torch.inf, 0.0, 1.0, -1.0, 0.5, 1.5]), 6000
    answers = [Answer(Request([1], 9, 2.0, (n // 2,)), [5] * (n % 2)) for n in range(count)]
    drawn = np.bincount(next_tokens(answers, logits.expand(count, -1)), minlength=7)
    assert drawn / count == pytest.approx((logits / 2).softmax(0).numpy(), abs=0.02)
    assert drawn[1] == 0
