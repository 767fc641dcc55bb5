"""Rewrites a LoRA with one rank and a scale of 1, since servers ignore peft's patterns for single layers."""

import json
import re
from pathlib import Path
from typing import TypedDict

import numpy as np
from safetensors.numpy import load_file, save_file

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


class ServingMetrics(TypedDict):
    rank: int
    layers: int


def write_one_rank(adapter: Path, folder: Path) -> ServingMetrics:
    config, tensors = json.loads((adapter / _CONFIG).read_bytes()), load_file(adapter / _WEIGHTS)
    layers = [key.removesuffix(".lora_A.weight") for key in tensors if key.endswith(".lora_A.weight")]
    rank = max(len(tensors[f"{layer}.lora_A.weight"]) for layer in layers)
    rank += -rank % 8  # vLLM's kernels work in these steps.
    for layer in layers:
        down, up = (tensors[f"{layer}.lora_{x}.weight"] for x in "AB")
        own = (
            alpha for key, alpha in config["alpha_pattern"].items() if re.fullmatch(rf".*\.({key})", layer)
        )
        scale = next(own, config["lora_alpha"]) / len(down) ** (0.5 if config["use_rslora"] else 1)
        tensors[f"{layer}.lora_A.weight"] = np.pad(down, ((0, rank - len(down)), (0, 0)))
        tensors[f"{layer}.lora_B.weight"] = np.pad(up * scale, ((0, 0), (0, rank - len(down))))
    config |= {"r": rank, "lora_alpha": rank, "rank_pattern": {}, "alpha_pattern": {}, "use_rslora": False}
    (folder / _CONFIG).write_text(json.dumps(config, indent=2))
    save_file(tensors, folder / _WEIGHTS, metadata={"format": "pt"})
    return {"rank": rank, "layers": len(layers)}
