"""What a config.json says of its model, before any weight is fetched. Importing this loads no torch."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

from lm_assets.errors import UserError
from lm_assets.models.families.family import family

Config = dict[str, Any]

_EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
DEQUANTIZED_ON_LOAD = ("mxfp4", "fp8")
"""The quantizations that are dequantized as the model loads, since they have no backward pass."""
KNOWN_MODEL_TYPES = Path(__file__).with_name("known_model_types.txt")
"""The types that transformers is known to load as causal models. scripts/check_architectures.py writes it."""


class UnusableModel(UserError):
    """A model that cannot be loaded or trained. The argument says why, without the recipe's key."""

    def __str__(self) -> str:
        return f"model: {self.args[0]}"


def text_config(config: Config) -> Config:
    return config | (config.get("text_config") or {})


def is_multimodal(config: Config) -> bool:
    """Whether the model is multimodal, with its language model beside vision or audio towers."""
    return any(config.get(key) for key in ("text_config", "vision_config", "audio_config"))


def expert_count(config: Config) -> int:
    """0 for a dense model."""
    text = text_config(config) | (config.get("ffn_config") or {})
    counts = [text.get(key) for key in _EXPERT_COUNTS]
    return next((count for count in counts if isinstance(count, int) and count > 1), 0)


def quantization(config: Config) -> str | None:
    """How the published weights are quantized: `4bit` or `8bit` by bitsandbytes, or the method's name."""
    if not (settings := text_config(config).get("quantization_config")):
        return None
    if settings.get("quant_method", "bitsandbytes") == "bitsandbytes":
        return "4bit" if settings.get("load_in_4bit") else "8bit"
    return settings["quant_method"]


def check_supported(config: Config, trusted: bool) -> None:
    """Raises for a checkpoint that no recipe could train."""
    kind, method = config.get("model_type"), quantization(config)
    has_code = "AutoModelForCausalLM" in config.get("auto_map", {})
    if has_code and not (trusted or _is_installed(kind)):
        raise UnusableModel(
            "comes with Python code of its own, which was not run. "
            "Read it, and if you trust it set `model.trust_remote_code: true`."
        )
    if not (has_code and trusted) and (reason := _refusal(config)):
        raise UnusableModel(f"the `{kind}` architecture cannot be trained, since {reason}; name another.")
    if (package := family(kind).needs) and not find_spec(package):
        raise UnusableModel(f"`{kind}` needs {package} for its towers; run `pip install {package}`.")
    if method not in (None, "4bit", *DEQUANTIZED_ON_LOAD):
        raise UnusableModel(
            f"its weights are quantized as {method}, which cannot be trained; name the original "
            "model, with `model.quantize: 4bit` to save memory."
        )
    if method == "4bit" and expert_count(config) and config.get("transformers_version", "").startswith("4."):
        raise UnusableModel(
            "its experts were quantized one by one, which transformers no longer reads; "
            "name the original model."
        )


def _refusal(config: Config) -> str | None:
    kind = config.get("model_type")
    if config.get("is_encoder_decoder"):
        return "it is an encoder with a decoder"
    if any(name.endswith("ForMaskedLM") for name in config.get("architectures") or ()):
        return "it fills in masks, and does not continue text"
    if not _is_installed(kind):
        return "the installed transformers has no causal language model of that name"
    return family(kind).refusal


def _is_installed(model_type: str | None) -> bool:
    if model_type in ("shared_llama", *KNOWN_MODEL_TYPES.read_text().split()):
        return True
    from transformers.models.auto import modeling_auto as auto  # Only now, since it imports torch.

    tables = auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    return any(model_type in table for table in tables)
