"""Prompts that are kept, and adapters that share a base, against plain transformers and peft."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model

from lm_assets.inference.batch_limits import BatchLimits
from lm_assets.inference.generator import Generator
from lm_assets.inference.prefix_cache import PrefixCache
from lm_assets.inference.sampling import Request
from lm_assets.inference.shared_adapters import CannotShare, SharedAdapters
from lm_assets.models import fallbacks
from lm_assets.models.network import Network
from lm_assets_tests import tiny
from lm_assets_tests.inference.test_generator import PROMPTS, plainly
from lm_assets_tests.inference.test_on_a_gpu import on_gpu, prompt

pytestmark = pytest.mark.filterwarnings("ignore")


def caching(model):
    fallbacks.report_to(lambda _: None)
    return Generator(Network(model, "fp32", 512, 50), (), 4, PrefixCache())


def cached(generator, ids):
    return generator.answer([Request(ids, 1)])[0].cached_tokens


def saved_adapter(folder, model, seed, targets="all-linear"):
    torch.manual_seed(seed)
    config = LoraConfig(r=2 + seed, lora_alpha=3, target_modules=targets, init_lora_weights=False)
    (peft := get_peft_model(model, config).eval()).save_pretrained(folder)
    return peft


@pytest.mark.parametrize("kind", ["llama", "gemma2", "deepseek_v3"])
def test_kept_prefixes_change_no_answer(kind):
    own, model = caching(tiny.model(kind, "eager").eval()), tiny.model(kind, "eager").eval()
    known, chance = [prompt(300)], np.random.default_rng(0)
    cached(own, known[0])
    for _ in range(3):
        starts = [known[chance.integers(len(known))][: chance.integers(200, 330)] for _ in range(2)]
        prompts = [start + chance.integers(4, 500, 5).tolist() for start in starts]
        answers = own.answer([Request(ids, 3) for ids in (prompts[0], *prompts)])
        for answer, start in zip(answers[1:], starts, strict=True):
            assert answer.tokens == plainly(model, answer.request.prompt, 3, None)
            assert answer.cached_tokens in (len(start), len(start) - 1)
            known.append(answer.request.prompt + answer.tokens)


def test_the_least_recently_used_go_first_and_all_go_before_a_batch_is_halved(monkeypatch):
    own, (a, b, c) = caching(model := tiny.model("llama")), map(prompt, (40, 41, 42))
    most = 100 * 2 * 2 * 32 * 4  # Tokens, layers, keys and values, their width, and fp32.
    monkeypatch.setattr(BatchLimits, "prefix_bytes", lambda *_: most)
    assert [cached(own, ids) for ids in (a, b, a, c, a, b)] == [0, 0, 39, 0, 39, 0]
    assert [cached(own, prompt(200)) for _ in range(2)] == [0, 100] and own.prefix_cache.bytes == most

    def limit(*_):
        if own.prefix_cache.bytes:
            raise torch.OutOfMemoryError

    model.get_input_embeddings().register_forward_pre_hook(limit)
    own.answer([Request(a, 2), Request(b, 2)])
    assert not fallbacks.taken("full batch of answers")


def test_equal_ids_with_other_keys_share_nothing_from_there_on():
    @dataclass(frozen=True)
    class WithPicture(Request):
        picture: str = ""

        @property
        def token_keys(self):
            return (*self.prompt[:4], (self.prompt[4], self.picture), *self.prompt[5:])

    own = caching(tiny.model("llama"))
    answers = [own.answer([WithPicture(PROMPTS[0], 1, picture=name)])[0] for name in ("cat", "dog", "cat")]
    assert [answer.cached_tokens for answer in answers] == [0, 4, 10]


def test_keys_that_depend_on_the_length_are_not_kept():
    scaled = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [8.0] * 4, "factor": 4.0}
    own = caching(tiny.model("phi3", hidden_size=32, num_attention_heads=4, rope_parameters=scaled))
    assert [cached(own, PROMPTS[0]) for _ in range(2)] == [0, 0] and fallbacks.taken("prefix cache")


@pytest.mark.parametrize("kind", ["qwen3", "gpt2", "lfm2"])
def test_adapters_in_one_batch_each_give_pefts_answer(tmp_path, kind):
    own, base = caching(tiny.model(kind).eval()), tiny.model(kind).eval()
    own.adapters = SharedAdapters(own.network)
    pefts = [saved_adapter(tmp_path / str(seed), tiny.model(kind), seed) for seed in range(2)]
    adapters = [own.adapters.load(name, tmp_path / name) for name in "01"]
    pairs = [(ids, at) for ids in (prompt(70), PROMPTS[1]) for at in (0, 2, 1)]
    requests = [Request(ids, 4, adapter=[*adapters, None][at]) for ids, at in pairs]
    expected = [plainly([*pefts, base][at], ids, 4, None) for ids, at in pairs]
    assert len({*map(tuple, expected[:3])}) == 3
    for _ in range(2):
        assert [answer.tokens for answer in own.answer(requests)] == expected


def test_an_adapter_on_the_head_cannot_share(tmp_path):
    saved_adapter(tmp_path, tiny.model("qwen2"), 0, ["lm_head"])
    with pytest.raises(CannotShare, match="lm_head"):
        SharedAdapters(caching(tiny.model("qwen2")).network).load("head", tmp_path)


def test_on_a_gpu_neither_makes_the_host_wait(tmp_path):
    saved_adapter(tmp_path / "adapter", tiny.model("llama"), 0)
    with on_gpu(tmp_path / "base", torch.bfloat16) as (plain, gpu):
        (own := Generator(plain.network, (), 4, PrefixCache())).answer([])
        own.adapters = SharedAdapters(own.network)
        requests = [
            Request(PROMPTS[0], 3, adapter=a) for a in (own.adapters.load("a", tmp_path / "adapter"), None)
        ]
        gpu.waits.clear()
        first, second = own.answer(requests), own.answer(requests)
        assert len(gpu.waits) == 6 and [answer.cached_tokens for answer in first + second] == [0, 0, 10, 10]
        assert len(own.answer([Request(PROMPTS[0], 2, top_logprobs=2)])[0].logprobs) == 2
