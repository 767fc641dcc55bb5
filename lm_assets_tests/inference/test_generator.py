"""The generator, against transformers' own `generate` and the sampled distribution."""

import numpy as np
import pytest
import torch

from lm_assets.inference import continuous_batch
from lm_assets.inference.batch_limits import BatchLimits
from lm_assets.inference.generator import Generator
from lm_assets.inference.sampling import Answer, Request, SamplingParams, next_tokens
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


@pytest.mark.parametrize("kind", ["mistral", "lfm2"])
def test_running_out_of_memory_loses_no_token_and_is_remembered(kind):
    own, requests = generator(model := tiny.model(kind), (), 8), samples(PROMPTS[1:3])
    expected, written, failures = [*map(whole, own.answer(requests))], [], []

    def limit(_, ids):
        if len(written) >= 20 and len(ids[0]) * ids[0].shape[1] in (4, 8) and len(failures) < 2:
            failures.append(len(written))
            raise torch.OutOfMemoryError

    model.get_input_embeddings().register_forward_pre_hook(limit)
    assert [*map(whole, own.answer(requests, written.append))] == expected
    assert len(failures) == 2 and len(written) == sum(map(len, expected))
    assert fallbacks.taken("full batch of answers")
    written.clear()
    own.answer(requests, written.append)
    assert len(set(written[:12])) <= 2


@pytest.mark.parametrize("kind", ["qwen3", "gemma2", "phi3"])
def test_long_prompts_are_computed_in_pieces_and_shared_across_pages(kind):
    scaled = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [8.0] * 4, "factor": 4.0}
    phi3 = {"hidden_size": 32, "num_attention_heads": 4, "initializer_range": 0.3, "rope_parameters": scaled}
    options = phi3 | {"original_max_position_embeddings": 60} if kind == "phi3" else {}
    model, passes = tiny.model(kind, "eager", **options).eval(), []
    prompts = [np.random.RandomState(n).randint(4, 500, n).tolist() for n in (150, 64, 129)]
    counts = zip(prompts, (3, 1, 2), strict=True)
    requests = [Request(prompt, 2 + at) for prompt, count in counts for at in range(count)]
    expected = [plainly(model, request.prompt, request.max_new_tokens, None) for request in requests]
    (own := Generator(Network(model, "fp32", 256, 50), ())).answer([])
    model.get_input_embeddings().register_forward_hook(lambda _, ids, __: passes.append(ids[0].numel()))
    assert [*map(whole, own.answer(requests))] == expected
    assert max(passes) <= 51


@pytest.mark.parametrize("top_p", [0, 0.3, 0.9, 0.999])
def test_top_p_and_penalties_draw_what_sorted_and_edited_logits_would(top_p):
    torch.manual_seed(0)
    logits = (3 * torch.randn(60, 3000)).round(decimals=1)  # With many ties, as in bf16.
    params, written, edited = SamplingParams(top_p, 0.5, 0.25, {7: 9.0}), [7, 7, 9], logits.clone()
    edited[1:, 7] += 9 - 2 * 0.5 - 0.25
    edited[1:, 9] -= 0.5 + 0.25
    for row in edited[1:]:
        weights, order = (row / 0.8).softmax(0).sort(descending=True, stable=True)
        row[order[1:][weights.cumsum(0)[:-1] >= top_p]] = -torch.inf

    def answers(params):
        return [Answer(Request([1], 9, 0.8, (n,), params if n else None), written) for n in range(60)]

    assert next_tokens(answers(params), logits) == next_tokens(answers(None), edited)


def test_tokens_are_drawn_as_often_as_their_tempered_probability():
    logits, count = torch.tensor([2.0, -torch.inf, 0.0, 1.0, -1.0, 0.5, 1.5]), 6000
    answers = [Answer(Request([1], 9, 2.0, (n // 2,)), [5] * (n % 2)) for n in range(count)]
    drawn = np.bincount(next_tokens(answers, logits.expand(count, -1)), minlength=7)
    assert drawn / count == pytest.approx((logits / 2).softmax(0).numpy(), abs=0.02)
    assert drawn[1] == 0


def test_answers_that_outgrow_memory_wait_and_then_carry_on(monkeypatch):
    own, written = generator(tiny.model("mistral"), (), 8), []
    requests = samples([PROMPTS[0], PROMPTS[3]], range(2), room=70)
    expected = [*map(whole, own.answer(requests))]
    monkeypatch.setattr(continuous_batch, "HEADROOM", 1)
    monkeypatch.setattr(BatchLimits, "holds", lambda _, cached_tokens, *__: cached_tokens <= 6 * 64)
    answers = own.answer(requests, written.append)
    assert [*map(whole, answers)] == expected and len(written) == 4 * 70
    assert set(written[:4]) == set(answers) and set(written[-8:]) == set(answers[2:])
