"""Rewrites a LoRA with one rank and a scale of 1, since servers ignore peft's patterns for single layers."""

import json
import re
from pathlib import Path
from typing import TypedDict

import numpy as np
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from lm_assets.errors import UserError
from lm_assets.models.export.published_names import published_names
from lm_assets.models.families.layer_names import PROJECTORS, TOWERS, is_within

_CONFIG, _WEIGHTS, _PREFIX = "adapter_config.json", "adapter_model.safetensors", "base_model.model."
VLLM_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)


class ServingMetrics(TypedDict):
    rank: int
    layers: int


def write_one_rank(adapter: Path, folder: Path, base: Path | None = None) -> ServingMetrics:
    """Writes the servable copy into `folder`. Given the `base`, layers are named as in its files."""
    config = json.loads((adapter / _CONFIG).read_bytes())
    if reason := unservable(adapter):
        raise UserError(reason)
    factors, served = scaled_factors(adapter), {}
    layers = list(factors)
    names = published_names(layers, base) if base else {layer: layer for layer in layers}
    largest = max(len(down) for down, _ in factors.values())
    rank = next((allowed for allowed in VLLM_RANKS if allowed >= largest), largest)
    for layer, name in names.items():
        down, up = factors[layer]
        served[f"{_PREFIX}{name}.lora_A.weight"] = np.pad(down, ((0, rank - len(down)), (0, 0)))
        served[f"{_PREFIX}{name}.lora_B.weight"] = np.pad(up, ((0, 0), (0, rank - len(down))))
    config |= {"r": rank, "lora_alpha": rank, "rank_pattern": {}, "alpha_pattern": {}, "use_rslora": False}
    if list(names.values()) != layers:
        config["target_modules"] = sorted(names.values())
    (folder / _CONFIG).write_text(json.dumps(config, indent=2))
    save_file(served, folder / _WEIGHTS, metadata={"format": "pt"})
    return {"rank": rank, "layers": len(layers)}


def scaled_factors(adapter: Path) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Each adapted layer's A, and its B times the layer's scale."""
    config, tensors = json.loads((adapter / _CONFIG).read_bytes()), load_file(adapter / _WEIGHTS)
    patterns, factors = config["alpha_pattern"], {}
    for key in (key for key in tensors if key.endswith(".lora_A.weight")):
        layer = key[len(_PREFIX) :].removesuffix(".lora_A.weight")
        down, up = (tensors[f"{_PREFIX}{layer}.lora_{x}.weight"] for x in "AB")
        alphas = (patterns[name] for name in patterns if re.fullmatch(rf"(.*\.)?({name})", layer))
        scale = next(alphas, config["lora_alpha"]) / len(down) ** (0.5 if config["use_rslora"] else 1)
        factors[layer] = down, up * scale
    return factors


def beyond_plain_lora(result: Path) -> str | None:
    """Why a trained result is more than low-rank updates to linear layers, or None if it is just that."""
    if not (result / _CONFIG).exists():
        return "it is fully trained"
    config = json.loads((result / _CONFIG).read_bytes())
    reasons = {
        "use_dora": "it is a DoRA",
        "modules_to_save": "it trains entire modules",
        "trainable_token_indices": "it trains the rows of added or end-of-turn tokens",
        "target_parameters": "it adapts experts",
    }
    return next((reason for key, reason in reasons.items() if config.get(key)), None)


def unservable(adapter: Path) -> str | None:
    """Why servers cannot load this adapter, or None if they can."""
    config = json.loads((adapter / _CONFIG).read_bytes())
    if bare := config.get("target_parameters"):
        # vLLM reads these in one of two layouts, by model, and llama.cpp in neither.
        owners = sorted({name.split(".")[-2] for name in bare})
        return (
            "serving_adapter: this adapter is on experts too, which servers do not read in peft's form. "
            f"Serve `merged_model`, or train with `adapter.ignore: [{', '.join(owners)}]`."
        )
    if config.get("use_dora") or config.get("modules_to_save"):
        raise UserError(
            "serving_adapter: the adapter that this one started from is a DoRA or trains entire modules, "
            "which servers do not load. Serve `merged_model`."
        )
    with safe_open(adapter / _WEIGHTS, "numpy") as weights:
        if any(is_within(name, TOWERS + PROJECTORS) for name in weights.keys()):  # noqa: SIM118
            return (
                "serving_adapter: this adapter is on the vision tower too, which servers pass over. "
                "Serve `merged_model`."
            )
    if config.get("trainable_token_indices"):
        return (
            "serving_adapter: this adapter holds trained token rows, which servers do not load. "
            "Serve `merged_model`, or train with `adapter.train_end_of_turn: false`."
        )
    return None
