"""Loads a base model, or creates one with random weights."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import constants
from peft import PeftModel
from torch import nn
from transformers import (
    CONFIG_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    BitsAndBytesConfig,
    FineGrainedFP8Config,
    GenerationConfig,
    Mxfp4Config,
)
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from lm_assets.errors import UserError, first_line
from lm_assets.models import shared_llama  # noqa: F401
from lm_assets.models.adapters.whole_model import adapt_whole_model, adapts_whole_model
from lm_assets.models.families.configs import (
    DEQUANTIZED_ON_LOAD,
    UnusableModel,
    check_supported,
    quantization,
)
from lm_assets.models.quantized_experts import dequantize_experts, with_experts
from lm_assets.models.quantized_linear import dequantized, is_4bit, prepare_4bit_layers
from lm_assets.recipe.schema import Model
from lm_assets.recipe.spelling import did_you_mean


def load_model(
    folder: Path,
    dtype: torch.dtype | str,
    device: torch.device,
    quantize: str = "none",
    trusted: bool = False,
    with_towers: bool = False,
    quantize_experts: bool = False,
) -> Any:
    """Loads the causal class if there is one, and otherwise, or `with_towers`, the multimodal one.

    With the dtype `auto`, on the CPU, the weights stay mapped from their files.
    """
    config, options = read_config(folder), {}
    check_supported(config, trusted)
    if (published := quantization(config)) in DEQUANTIZED_ON_LOAD:
        quantizer = Mxfp4Config if published == "mxfp4" else FineGrainedFP8Config
        options["quantization_config"] = quantizer(dequantize=True)
    elif quantize == "4bit" and not published:
        nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
        options["quantization_config"] = with_experts(nf4) if quantize_experts else nf4
    causal = config.get("model_type") in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or "auto_map" in config
    loader = (None if causal and not with_towers else multimodal_class(folder)) or AutoModelForCausalLM
    try:
        with offline():
            model, report = loader.from_pretrained(
                folder,
                dtype=dtype,
                device_map={"": device},
                trust_remote_code=trusted,
                weights_only=True,
                # They are code from the Hub, and each call of `train()` would put them in place of ours.
                use_kernels=False,
                output_loading_info=True,
                **options,
            )
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        reason = f"cannot be loaded as a causal language model ({first_line(error)}); name another."
        raise UnusableModel(reason) from None
    if report["missing_keys"]:
        raise UnusableModel(
            f"its weights lack {', '.join(sorted(report['missing_keys'])[:3])}; name a complete "
            "causal language model, or set `model.init: random`."
        )
    if published in DEQUANTIZED_ON_LOAD:
        _forget_quantization(model)
    prepare_4bit_layers(model)
    return model


def load_plain(
    folder: Path,
    dtype: torch.dtype,
    trusted: bool,
    quantize: str = "none",
    with_towers: bool = False,
    quantize_experts: bool = False,
) -> Any:
    """Loads a model on the CPU, with any 4-bit layers dequantized into ordinary ones."""
    model = load_model(folder, dtype, torch.device("cpu"), quantize, trusted, with_towers, quantize_experts)
    if not getattr(model, "is_loaded_in_4bit", False):
        return model
    dequantize_experts(model)
    with torch.device("meta"):
        plain = type(model)(_unquantized(deepcopy(model.config)))
    for name, layer in list(model.named_modules()):
        if is_4bit(layer):
            weight, linear = dequantized(layer).to(dtype), plain.get_submodule(name)
            linear.weight = nn.Parameter(weight if isinstance(linear, nn.Linear) else weight.T.contiguous())
            linear.bias = layer.bias
            model.set_submodule(name, linear)
    return _forget_quantization(model)


def read_config(folder: Path) -> dict[str, Any]:
    return json.loads((folder / "config.json").read_bytes())


def multimodal_class(folder: Path) -> Any:
    """The auto class that loads a multimodal checkpoint with its towers. None for any other."""
    multimodal = read_config(folder).get("model_type") in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    return AutoModelForImageTextToText if multimodal else None


def _unquantized(config: Any) -> Any:
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)
    return config


def _forget_quantization(model: Any) -> Any:
    """Removes the marks of quantization, so that peft adapts and transformers saves it as any other."""
    _unquantized(model.config)
    for mark in ("hf_quantizer", "quantization_method", "is_quantized", "is_loaded_in_4bit"):
        vars(model).pop(mark, None)
    if conversions := getattr(model, "_weight_conversions", None):
        usual = {repr(rule.source_patterns) for rule in get_model_conversion_mapping(model)}
        kept = [rule for rule in conversions if repr(rule.source_patterns) in usual]
        model._weight_conversions = kept or None
    return model


@contextmanager
def offline() -> Iterator[None]:
    """Keeps the Hub's client off the network, where bitsandbytes looks for a kernel as it loads."""
    before, constants.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE, True
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE = before


def load_result(
    base: Path,
    trained: Path | None,
    source: Model,
    tokenizer: Any,
    added: list[str],
    dtype: torch.dtype,
    device: torch.device,
    with_towers: bool = False,
) -> Any:
    """The base alone, the base with a trained adapter, or a fully trained model."""
    adapter = trained and (trained / "adapter_config.json").exists()
    folder = base if adapter else trained or base
    names_whole_model = adapts_whole_model(trained)
    with_towers = with_towers or names_whole_model
    trusted, experts = source.trust_remote_code, source.quantize_experts
    model = load_model(folder, dtype, device, source.quantize, trusted, with_towers, experts)
    fit_vocabulary(model, tokenizer, added)
    if trained:
        model.generation_config = GenerationConfig.from_pretrained(trained)
    if not (trained and adapter):
        return model
    causal_class = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model.config.model_type, type(model).__name__)
    if with_towers and causal_class != type(model).__name__ and not names_whole_model:
        return adapt_whole_model(model, trained)
    return PeftModel.from_pretrained(model, trained)


def fit_vocabulary(model: Any, tokenizer: Any, added: list[str]) -> None:
    rows = model.get_input_embeddings().num_embeddings
    if tokenizer.vocab_size > rows:
        raise UserError(
            f"model.tokenizer: has {len(tokenizer):,} tokens, but the model has embeddings for {rows:,}; "
            "use the model's tokenizer."
        )
    if added and len(tokenizer) > rows:
        with torch.random.fork_rng():
            torch.manual_seed(0)
            model.resize_token_embeddings(len(tokenizer))


def random_model(
    folder: Path, overrides: dict[str, Any], tokenizer: Any, seed: int, trusted: bool = False
) -> Any:
    overrides = dict(overrides)
    kind = overrides.pop("model_type", None)
    if kind is not None and kind not in CONFIG_MAPPING:
        advice = did_you_mean(str(kind), CONFIG_MAPPING.keys()) or "; use the one in a model's config.json."
        raise UserError(f"model.config.model_type: there is no `{kind}`{advice}")
    try:
        start = (
            CONFIG_MAPPING[kind]() if kind else AutoConfig.from_pretrained(folder, trust_remote_code=trusted)
        )
        known = [*start.to_dict(), *start.attribute_map]
        if unknown := [key for key in overrides if key not in known]:
            advice = did_you_mean(unknown[0], known) or f". Its settings are in `{type(start).__name__}`."
            raise UserError(f"model.config.{unknown[0]}: `{start.model_type}` has no such setting{advice}")
        # Settings that are derived from others, such as the width of a head, must be derived again.
        values = {} if kind else _unquantized(start).to_dict()
        if "num_hidden_layers" in overrides:
            values.pop("layer_types", None)
        if {"hidden_size", "num_attention_heads"} & overrides.keys():
            values.pop("head_dim", None)
        values |= {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos")}
        # An embedding's padding row is never trained, and tokenizers often pad with EOS.
        values |= {"pad_token_id": None, "vocab_size": max(len(tokenizer), values.get("vocab_size", 0))}
        values |= {start.attribute_map.get(key, key): value for key, value in overrides.items()}
        torch.manual_seed(seed)
        return AutoModelForCausalLM.from_config(
            type(start).from_dict(values), dtype=torch.float32, trust_remote_code=trusted
        )
    except UserError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:300]
        raise UserError(f"model.config: does not describe a model ({cause}); mend it.") from None
