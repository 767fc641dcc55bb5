"""A GGUF file is refused if llama.cpp computes something else from it than transformers from its source."""

from typing import get_args, get_type_hints

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from lm_assets.assets.export.gguf_probe import logit_error
from lm_assets.errors import UserError
from lm_assets.models.export import llama_cpp
from lm_assets.recipe.schema import Gguf
from lm_assets.worker.job import LOGITS, LogitsTask
from lm_assets_tests import tiny
from lm_assets_tests.exports import vocabularies
from lm_assets_tests.exports.test_gguf import exported
from lm_assets_tests.project import path_without, run_here

pytestmark = [pytest.mark.usefixtures("in_process"), pytest.mark.filterwarnings("ignore")]


@pytest.mark.slow
@pytest.mark.usefixtures("converter_here")
def test_a_setting_that_llama_cpp_ignores_is_refused_even_within_the_noise_of_quantization(project):
    def export(normalised):
        config = {"norm_topk_prob": normalised, "initializer_range": 0.02}
        return exported(project, "qwen3_moe", vocabularies.smollm2(), quantize="q4_k_m", steps=1, **config)

    with pytest.raises(UserError, match=r"disagrees with transformers.*norm_topk_prob"):
        export(False)
    assert not [*project.path.rglob("*.gguf")]
    assert export(True).metrics["logit_error"] > 0


@pytest.mark.slow
@pytest.mark.usefixtures("converter_here")
def test_a_right_file_passes_in_every_number_format(project, monkeypatch):
    monkeypatch.setenv("LLAMA_ARG_ROPE_FREQ_BASE", "7")
    errors = {
        quantize: exported(
            project, "llama", vocabularies.pieces("llama"), quantize=quantize, steps=1
        ).metrics["logit_error"]
        for quantize in get_args(get_type_hints(Gguf)["quantize"])
    }
    assert errors["f32"] < 0.001 < errors["q8_0"] < errors["q4_0"]


@pytest.mark.slow
@pytest.mark.usefixtures("converter_here")
def test_a_file_that_quantizing_has_spoilt_is_refused(project, monkeypatch):
    def convert(folder, target, *rest, convert=llama_cpp.convert):
        from gguf import GGUFReader

        files = convert(folder, target, *rest)
        (norm,) = (each for each in GGUFReader(target, "r+").tensors if each.name == "output_norm.weight")
        norm.data[::2] *= -1
        return files

    monkeypatch.setattr(llama_cpp, "convert", convert)
    with pytest.raises(UserError, match=r"In q8_0, its logits are off by"):
        exported(project, "llama", vocabularies.pieces("llama"), quantize="q8_0", steps=1)


def test_a_missing_runner_is_named_before_training(project, monkeypatch):
    monkeypatch.setenv("PATH", path_without("llama-perplexity"))
    with pytest.raises(UserError, match=r"needs .*llama-perplexity"):
        project.recipe().build(asset="gguf_model")
    assert not (project.path / ".lm_assets/results").exists()


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe", "gemma3"])
@torch.no_grad()
def test_a_bf16_source_gives_the_logits_of_its_fp32_copy(project, tmp_path, kind):
    tiny.model(kind).bfloat16().save_pretrained(source := tmp_path / "source")
    task = LogitsTask(tuple(range(5, 25)))
    run_here(None, project.recipe().graph().resolved.job(task, tmp_path, source), print)
    exact, rounded = np.load(tmp_path / LOGITS)
    plain = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    tolerance = 1e-3 if kind == "gemma3" else 1e-5  # Gemma rounds its embedding's scale as it loads.
    np.testing.assert_allclose(exact, plain(torch.tensor([task.tokens])).logits[0], atol=tolerance)
    assert 0.0005 < logit_error(rounded, exact) < 0.05


def test_the_error_is_a_share_of_the_spread_whatever_the_offset():
    logits = np.random.default_rng(0).normal(size=(9, 100))
    assert logit_error(1.25 * logits - 7, logits) == pytest.approx(0.25)
    assert logit_error(np.full_like(logits, np.nan), logits) == np.inf
