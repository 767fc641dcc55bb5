"""Loads a base model, or creates one with random weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import constants
from peft import PeftModel
from transformers import (
    CONFIG_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    BitsAndBytesConfig,
    GenerationConfig,
)

from lm_assets.errors import UserError, first_line
from lm_assets.models import shared_llama  # noqa: F401
from lm_assets.recipe.schema import Model
from lm_assets.recipe.spelling import nearest


def load_model(
    folder: Path,
    dtype: torch.dtype | str,
    device: torch.device,
    quantize: str = "none",
    trusted: bool = False,
) -> Any:
    """With the dtype `auto`, on the CPU, the weights stay mapped from their files."""
    options: dict[str, Any] = {}
    if quantize == "4bit":
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
        )
    try:
        model, report = AutoModelForCausalLM.from_pretrained(
            folder,
            dtype=dtype,
            device_map={"": device},
            trust_remote_code=trusted,
            weights_only=True,
            # They are code from the Hub, and each call of `train()` would put them in place of our own.
            use_kernels=False,
            output_loading_info=True,
            **options,
        )
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise UserError(
                "model: comes with Python code of its own, which was not run. "
                "Read it, and if you trust it set `model.trust_remote_code: true`."
            ) from None
        raise UserError(
            f"model: cannot be loaded as a causal language model ({first_line(error)}); name another."
        ) from None
    if report["missing_keys"]:
        raise UserError(
            f"model: its weights lack {', '.join(sorted(report['missing_keys'])[:3])}; name a complete "
            "causal language model, or set `model.init: random`."
        )
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            # bitsandbytes would repack the weights at the first validation, in a form with no backward pass.
            module.support_avx512bf16_for_cpu = False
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
) -> Any:
    """The base alone, the base with a trained adapter, or a fully trained model."""
    adapter = trained and (trained / "adapter_config.json").exists()
    folder = base if adapter else trained or base
    model = load_model(folder, dtype, device, source.quantize, source.trust_remote_code)
    fit_vocabulary(model, tokenizer, added)
    if trained:
        model.generation_config = GenerationConfig.from_pretrained(trained)
    return PeftModel.from_pretrained(model, trained) if adapter else model


def fit_vocabulary(model: Any, tokenizer: Any, added: list[str]) -> None:
    rows = model.get_input_embeddings().num_embeddings
    if tokenizer.vocab_size > rows:
        raise UserError(
            f"model.tokenizer: has {len(tokenizer):,} tokens, but the model has embeddings for {rows:,}; "
            "use the model's own tokenizer."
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
        raise UserError(
            f"model.config.model_type: there is no `{kind}`; "
            f"did you mean `{nearest(str(kind), CONFIG_MAPPING.keys())}`?"
        )
    try:
        start = (
            CONFIG_MAPPING[kind]() if kind else AutoConfig.from_pretrained(folder, trust_remote_code=trusted)
        )
        known = [*start.to_dict(), *start.attribute_map]
        if unknown := [key for key in overrides if key not in known]:
            raise UserError(
                f"model.config.{unknown[0]}: `{start.model_type}` has no such setting; "
                f"did you mean `{nearest(unknown[0], known)}`?"
            )
        # Settings that are derived from others, such as the width of a head, must be derived again.
        values = {} if kind else start.to_dict()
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
