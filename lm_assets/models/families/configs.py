"""What a config.json says of its model, before any weight is fetched. Nothing here imports torch."""

import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from lm_assets.errors import UserError
from lm_assets.models.families.family import family

Config = dict[str, Any]

_EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
UNDONE = ("mxfp4", "fp8")
"""The quantizations that are undone as the model loads, since they have no backward pass."""


def text_config(config: Config) -> Config:
    return config | (config.get("text_config") or {})


def is_wrapped(config: Config) -> bool:
    """Whether its language model lies inside one that also sees or hears."""
    return any(config.get(key) for key in ("text_config", "vision_config", "audio_config"))


def expert_count(config: Config) -> int:
    """0 for a dense model."""
    text = text_config(config) | (config.get("ffn_config") or {})
    counts = [text.get(key) for key in _EXPERT_COUNTS]
    return next((count for count in counts if isinstance(count, int) and count > 1), 0)


def quantization(config: Config) -> str | None:
    """How the published weights are quantized: `4bit` or `8bit` by bitsandbytes, or the method's name."""
    if not (own := text_config(config).get("quantization_config")):
        return None
    if own.get("quant_method", "bitsandbytes") == "bitsandbytes":
        return "4bit" if own.get("load_in_4bit") else "8bit"
    return own["quant_method"]


def check_supported(config: Config, trusted: bool) -> None:
    """Raises for a checkpoint that no recipe could train."""
    kind, method = config.get("model_type"), quantization(config)
    if "AutoModelForCausalLM" in config.get("auto_map", {}) and (trusted or not _is_installed(kind)):
        if not trusted and kind != "shared_llama":
            raise UserError(
                "model: comes with Python code of its own, which was not run. "
                "Read it, and if you trust it set `model.trust_remote_code: true`."
            )
    elif reason := _refusal(config):
        raise UserError(f"model: the `{kind}` architecture cannot be trained, since {reason}; name another.")
    if (package := family(kind).needs) and not find_spec(package):
        raise UserError(f"model: `{kind}` needs {package} for its towers; run `pip install {package}`.")
    if method not in (None, "4bit", *UNDONE):
        raise UserError(
            f"model: its weights are quantized as {method}, which cannot be trained; name the original "
            "model, with `model.quantize: 4bit` to save memory."
        )
    if method == "4bit" and expert_count(config) and config.get("transformers_version", "").startswith("4."):
        raise UserError(
            "model: its experts were quantized one by one, which transformers no longer reads; "
            "name the original model."
        )


def _refusal(config: Config) -> str | None:
    kind = config.get("model_type")
    if config.get("is_encoder_decoder"):
        return "it is an encoder with a decoder"
    if any(name.endswith("ForMaskedLM") for name in config.get("architectures") or ()):
        return "it fills in masks, and does not continue text"
    if kind != "shared_llama" and not _is_installed(kind):
        return "the installed transformers has no causal language model of that name"
    return family(kind).refusal


def _is_installed(model_type: str | None) -> bool:
    return f'"{model_type}"' in (tables := _model_tables()) or not tables


@cache
def _model_tables() -> str:
    """Read as text, since importing them loads torch. If they move, loading is left to refuse."""
    spec = find_spec("transformers")
    assert spec and spec.origin
    path = Path(spec.origin).parent / "models" / "auto" / "modeling_auto.py"
    pattern = r"^MODEL_FOR_(?:CAUSAL_LM|IMAGE_TEXT_TO_TEXT)_MAPPING_NAMES = .*?^\)"
    return "".join(re.findall(pattern, path.read_text("utf-8"), re.M | re.S)) if path.exists() else ""
