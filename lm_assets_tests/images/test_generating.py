"""Each family's answers about pictures, against `generate` of plain transformers and peft."""

import copy
from functools import partial

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from lm_assets.data.images.decoding import describe_image
from lm_assets.data.images.families import FAMILIES
from lm_assets.data.images.processor import ImageProcessor, ImageSetup
from lm_assets.inference.generator import Generator
from lm_assets.inference.prefix_cache import PrefixCache
from lm_assets.inference.sampling import Answer, Request
from lm_assets.inference.static_batch import StaticBatch
from lm_assets.models.frozen_vision import frozen_vision
from lm_assets.models.loading import load_result
from lm_assets.recipe.schema import Model
from lm_assets_tests.images import plain, vlms

A, B, C = vlms.picture(0), vlms.picture(1), vlms.picture(2, (17, 33))
# The first two share a prompt, and the third differs from them in its picture alone.
QUESTIONS = [[A, "What?"], [A, "What?"], [B, "What?"], ["Say hello."], ["Is ", C, " like ", A, "?"]]
TOKENS = 4


def adapted(model, within):
    names = [name for name, _ in model.named_modules() if name.endswith(("q_proj", "o_proj"))]
    torch.manual_seed(1)
    config = LoraConfig(r=2, target_modules=[name for name in names if within(name)], init_lora_weights=False)
    return get_peft_model(model, config).eval()


@pytest.mark.parametrize(
    "kind", [pytest.param(k, marks=[pytest.mark.slow] * (k not in ("qwen3_vl", "gemma3"))) for k in FAMILIES]
)
def test_every_way_of_generating_gives_the_tokens_and_probabilities_of_generate(tmp_path, kind):
    reference = vlms.plain_processor(folder := vlms.save(tmp_path, kind))
    model = adapted(plain.load(folder), lambda name: "vis" not in name)
    generator = Generator.of(copy.deepcopy(model), (), 512, prefix_cache=PrefixCache())
    tokenizer, network, pictures = AutoTokenizer.from_pretrained(folder), generator.network, {}
    processor = ImageProcessor(ImageSetup.read("", folder), tokenizer)
    network.vision = frozen_vision(network, processor, tokenizer, pictures, {})
    requests, expected = [], []
    for parts in QUESTIONS:
        files = [vlms.encoded(part) for part in parts if not isinstance(part, str)]
        pictures |= {describe_image(file)["sha256"]: file for file in files}
        ids = (given := plain.inputs(reference, *parts))["input_ids"][0]
        media = processor.locate(ids.numpy(), [*map(describe_image, files)])
        requests.append(Request(ids.tolist(), TOKENS, top_logprobs=0, media=media))
        expected.append(plain.greedy(model, given, TOKENS))
    assert expected[0][1] != pytest.approx(expected[2][1], abs=1e-4)

    def check(written=0):
        answers = [
            Answer(request, tokens[:written]) for request, (tokens, _) in zip(requests, expected, strict=True)
        ]
        generator.write(answers, None)
        for answer, (tokens, logprobs) in zip(answers, expected, strict=True):
            assert answer.tokens == tokens
            assert [entry.chosen for entry in answer.logprobs] == pytest.approx(logprobs[written:], abs=2e-5)
        return answers

    check()
    if network.packed:
        assert [answer.cached_tokens for answer in check()] == [len(r.prompt) - 1 for r in requests]
        generator.prefix_cache.clear()
        network.micro_batch_tokens = requests[0].media[0].start + 3  # A pass would end within an image.
        check(written=2)
    for options in ({"padded": True}, {"cached": False}):
        generator._strategy = partial(StaticBatch, **options)
        check(written=1)


@pytest.mark.slow
def test_an_adapter_of_the_causal_class_goes_on_the_model_with_its_tower(tmp_path):
    base, adapter = vlms.save(tmp_path / "base", "qwen3_5"), tmp_path / "adapter"
    (causal := adapted(AutoModelForCausalLM.from_pretrained(base), bool)).save_pretrained(adapter)
    GenerationConfig().save_pretrained(adapter)
    tokenizer, ids = AutoTokenizer.from_pretrained(base), torch.arange(5, 12)[None]
    whole = load_result(base, adapter, Model(), tokenizer, [], torch.float32, torch.device("cpu"), True)
    assert any("visual" in name for name, _ in whole.named_modules())
    torch.testing.assert_close(whole(input_ids=ids).logits, causal(input_ids=ids).logits)
