"""Generation's waits and memory, and the format that it is served in, on a simulated GPU."""

from contextlib import contextmanager

import numpy as np
import pytest
import torch

from lm_assets import api
from lm_assets.inference.generator import Generator
from lm_assets.inference.sampling import Request, SamplingParams
from lm_assets.models import fallbacks
from lm_assets.models.hardware import memory
from lm_assets.models.loading import load_model
from lm_assets_tests import tiny
from lm_assets_tests.inference.test_decoding_layers import adapt
from lm_assets_tests.inference.test_generator import PROMPTS, whole
from lm_assets_tests.project import ORDERS, Project
from lm_assets_tests.simulated_gpu import H100, T4, simulated

pytestmark = pytest.mark.filterwarnings("ignore")

# In fp32: one layer, whose keys and values each have 2 heads of 256.
WIDE = {"num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 256, "max_position_embeddings": 4096}
TOKEN_BYTES = 2 * 2 * 256 * 4


@contextmanager
def on_gpu(folder, dtype=torch.float32, card=H100, adapter=None, **overrides):
    tiny.model("llama", **overrides).save_pretrained(folder)
    fallbacks.report_to(lambda _: None)
    with simulated(card) as gpu:
        model = load_model(folder, dtype, torch.device("cuda"))
        if adapter:
            adapt(adapter, model)
        (generator := Generator.of(model.requires_grad_(False), (), 4096)).answer([])
        yield generator, gpu
    assert not fallbacks.taken("continuous batching") and not fallbacks.taken("decoding layers")


def prompt(length):
    return np.random.RandomState(length).randint(4, 500, length).tolist()


@pytest.mark.parametrize(("card", "dtype"), [(H100, torch.bfloat16), (T4, torch.float16)], ids=["H100", "T4"])
def test_the_host_waits_once_for_each_token_of_the_batch(tmp_path, card, dtype):
    params = SamplingParams(0.9, 0.5, 0.5, {3: 1.0})
    prompts = [PROMPTS[0]] * 3 + PROMPTS[1:3]
    requests = [Request(ids, 2 + at, at % 2, (at,), params if at else None) for at, ids in enumerate(prompts)]
    with on_gpu(tmp_path, dtype, card, "lora") as (generator, gpu):
        gpu.waits.clear()
        gpu.kernels.clear()
        generator.answer(requests)
        assert len(gpu.waits) == 6, gpu.waits
        assert not gpu.kernels["sort"]


def test_the_cache_holds_a_shared_prompt_once_and_no_answer_as_long_as_another(tmp_path):
    prompts, held = [prompt(1000)] * 12 + [prompt(900), prompt(5), prompt(6), prompt(7)], []
    requests = [Request(ids, 5 if len(ids) < 10 else 3, 1.0, (at,)) for at, ids in enumerate(prompts)]
    with on_gpu(tmp_path, **WIDE) as (generator, gpu):
        idle = gpu.memory.used
        generator.answer(requests, lambda _: held.append((gpu.memory.used - idle) / TOKEN_BYTES))
        assert gpu.memory.used == idle
    # Each prompt and answer ends within a page of 64 tokens. Slots of equal length would hold 16,000.
    assert held[40] < 1.25 * (1900 + 21 * 64) and held[-1] < 1.25 * 6 * 64 + 4 * 64


@pytest.mark.parametrize("lengths", [[1200], [200, 201, 202, 203, 204, 205]], ids=["long", "many"])
def test_it_keeps_within_the_memory_that_it_is_allowed(tmp_path, lengths, monkeypatch):
    requests = [Request(prompt(n), 2, 1.0, (seed,)) for n in lengths for seed in range(2)]
    monkeypatch.setattr(memory, "_allowed", memory._allowed)
    with on_gpu(tmp_path, **WIDE | {"head_dim": 64, "num_hidden_layers": 3, "intermediate_size": 512}) as (
        generator,
        gpu,
    ):
        idle = gpu.memory.used
        expected, unlimited = [*map(whole, generator.answer(requests))], gpu.memory.peak - idle
        memory.allow(torch.device("cuda"), (memory.RUNTIME_BYTES + idle + 0.6 * unlimited) / 1e9)
        assert [*map(whole, generator.answer(requests))] == expected
        assert not gpu.memory.failures


def test_a_model_is_served_in_the_16_bit_format_that_the_card_prefers_unless_it_overflows(tmp_path):
    base = tiny.save(tmp_path / "base")
    project = Project(tmp_path / "project", base)
    project.write("data/rows.jsonl", ORDERS[:4])
    (loud := tiny.model("llama")).model.layers[0].mlp.down_proj.weight.data *= 1e5
    loud.save_pretrained(tiny.save(tmp_path / "loud"))
    cases = {"fp16": (base, "fp16"), "bf16": (base, "bf16"), "loud": (tmp_path / "loud", "bf16")}
    with simulated(H100):
        for name, (folder, precision) in cases.items():
            train = {"steps": 1, "precision": precision, "learning_rate": 1e-3}
            project.recipe(name, model={"name": str(folder)}, adapter={"init": "default"}, train=train)
            project.build(name)
        assert api.load_model("fp16", project.path)[0].dtype == torch.bfloat16
    with simulated(T4):
        assert [api.load_model(name, project.path)[0].dtype for name in ("bf16", "loud")] == [
            torch.float16,
            torch.bfloat16,
        ]
