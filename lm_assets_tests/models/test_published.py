"""Checkpoints as they are published: quantized, in bf16, with a SentencePiece model, or of no use to us."""

import json

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from lm_assets.engine.resolve.model_files import ModelFiles
from lm_assets.errors import UserError
from lm_assets_tests import tiny
from lm_assets_tests.family_check import load_plainly, small_recipe, stored_tensors

pytestmark = [pytest.mark.usefixtures("in_process"), pytest.mark.filterwarnings("ignore")]

PLAIN = {"init": "default"}
FOUR_BITS = {"quant_method": "bitsandbytes", "load_in_4bit": True}
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def amend_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))


def publish(folder, tensors, **changes):
    save_file(
        {key: w.contiguous() for key, w in tensors.items()}, folder / "model.safetensors", {"format": "pt"}
    )
    amend_config(folder, **changes)


def mxfp4(published, plain):
    """Two 4-bit floats to a byte, and a power of two for each 32 of them."""
    stored, exact = (
        stored_tensors(tiny.save(f, "gpt_oss", intermediate_size=32)) for f in (published, plain)
    )
    for key in [key for key in stored if key.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = stored.pop(key).shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
        powers = torch.randint(-6, -3, codes.shape[:-1])
        stored[f"{key}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8)
        stored[f"{key}_scales"] = (powers + 127).to(torch.uint8)
        exact[key] = (torch.cat([E2M1, -E2M1])[codes] * 2.0 ** powers[..., None]).flatten(2).mT
    kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    publish(published, stored, quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": kept})
    publish(plain, exact)


def fp8(published, plain):
    """A scale for each block of 16 by 16."""
    stored, exact = (stored_tensors(tiny.save(folder, "qwen3_moe")) for folder in (published, plain))
    for key in [key for key in stored if key.endswith("proj.weight")]:
        scales = 2.0 ** torch.randint(-9, -6, [size // 16 for size in stored[key].shape])
        wide = scales.repeat_interleave(16, 0).repeat_interleave(16, 1)
        stored[key], stored[f"{key}_scale_inv"] = (stored[key] / wide).to(torch.float8_e4m3fn), scales
        exact[key] = stored[key].float() * wide
    settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [16, 16]}
    publish(published, stored, quantization_config=settings)
    publish(plain, exact)


def four_bits(published, plain):
    exact = stored_tensors(tiny.save(plain))
    settings = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype="bfloat16",
        bnb_4bit_use_double_quant=True,
    )
    model = AutoModelForCausalLM.from_pretrained(plain, quantization_config=settings, device_map="cpu")
    model.save_pretrained(published)
    tiny.tokenizer().save_pretrained(published)
    for key, weight in model.named_parameters():
        if hasattr(weight, "quant_state"):
            exact[key] = dequantize_4bit(weight.data, weight.quant_state)
    publish(plain, exact)


@pytest.mark.parametrize(
    ("quantize", "adapter"), [(mxfp4, PLAIN), (fp8, PLAIN), (four_bits, PLAIN), (mxfp4, None)]
)
def test_quantized_checkpoint_trains_and_merges_as_the_weights_that_it_stands_for(
    project, tmp_path, quantize, adapter
):
    quantize(*(folders := (tmp_path / "published", tmp_path / "plain")))
    asset = "merged_model" if adapter else "trained_model"
    ours, expected = (
        small_recipe(project, folder, adapter=adapter).build(asset=asset).path for folder in folders
    )
    torch.testing.assert_close(stored_tensors(ours), stored_tensors(expected), atol=2e-4, rtol=0)
    assert "quantization_config" not in (ours / "config.json").read_text()
    load_plainly(ours)


@pytest.mark.parametrize(
    ("config", "changes", "message"),
    [
        ({"quantization_config": {"quant_method": "awq"}}, {}, "quantized as awq"),
        ({"quantization_config": {"load_in_8bit": True}}, {}, "quantized as 8bit"),
        ({"quantization_config": FOUR_BITS}, {"adapter": None}, "add an adapter"),
        ({"quantization_config": FOUR_BITS}, {"adapter": {"init": "pissa"}}, "adapter.init"),
        (
            {"quantization_config": FOUR_BITS, "num_experts": 4, "transformers_version": "4.51.0"},
            {},
            "one by one",
        ),
        ({"quantization_config": {"quant_method": "fp8"}}, {"model": {"quantize": "4bit"}}, "remove the key"),
        ({"model_type": "t5", "is_encoder_decoder": True}, {}, "an encoder with a decoder"),
        ({"model_type": "bert", "architectures": ["BertForMaskedLM"]}, {}, "fills in masks"),
        ({"model_type": "vit"}, {}, "no causal language model of that name"),
        ({"model_type": "xlnet"}, {}, "attend to those after them"),
    ],
)
def test_hub_model_that_cannot_work_is_refused_before_its_weights_are_fetched(
    project, tmp_path, monkeypatch, config, changes, message
):
    amend_config(snapshot := tiny.save(tmp_path / "commit"), **config)
    asked = []
    monkeypatch.setattr(
        ModelFiles, "_download", lambda _, __, patterns, *___: asked.extend(patterns) or snapshot
    )
    with pytest.raises(UserError, match=message):
        project.recipe(**changes | {"model": {"name": "us/model"} | changes.get("model", {})}).build()
    assert "config.json" in asked
    assert not any("safetensors" in pattern for pattern in asked)


def test_merged_model_has_the_bases_format(project, tmp_path):
    stored = stored_tensors(base := tiny.save(tmp_path / "base", "deepseek_v3", num_hidden_layers=2))
    publish(
        base,
        {k: w + 0.001 if k.endswith("correction_bias") else w.bfloat16() for k, w in stored.items()},
        dtype="bfloat16",
    )
    stored = stored_tensors(base)

    def merged(**changes):
        result = small_recipe(project, base, adapter=PLAIN, **changes).build(asset="merged_model")
        return stored_tensors(result.path), json.loads((result.path / "config.json").read_text())["dtype"]

    (wide, named), (own, own_name) = merged(merged={"dtype": "fp32"}), merged()
    assert project.built == ["merged_model"]
    assert (named, own_name) == ("float32", "bfloat16")
    torch.testing.assert_close(own, {key: wide[key].to(w.dtype) for key, w in stored.items()}, rtol=0, atol=0)
    assert {w.dtype for w in merged(merged={"dtype": "fp16"})[0].values()} == {torch.float16}
    assert {w.dtype for w in wide.values()} == {torch.float32}


@pytest.mark.parametrize(
    ("adapter", "asset"), [(PLAIN, "lora_adapter"), (PLAIN, "merged_model"), (None, "trained_model")]
)
def test_sentencepiece_model_goes_with_the_result(project, tmp_path, adapter, asset):
    (tiny.save(base := tmp_path / "base") / "tokenizer.model").write_bytes(b"pieces")
    result = small_recipe(project, base, adapter=adapter).build(asset=asset)
    assert (result.path / "tokenizer.model").read_bytes() == b"pieces"
