"""Saves a model as its base was published: with its towers, its key names, and what transformers skips."""

import json
import re
from collections import Counter
from math import prod
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from lm_assets.models.distributed.sharding import save_gathered
from lm_assets.models.families.configs import expert_count, quantization
from lm_assets.models.families.file_patterns import WEIGHTS
from lm_assets.models.families.structure import decoder_of
from lm_assets.models.loading import load_plain, multimodal_class, read_config

_STORED = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
_INDEX = WEIGHTS[0][1]


def save_checkpoint(model: Any, base: Path, folder: Path, trusted: bool) -> int:
    """Saves an unsharded model, and returns its number of parameters."""
    if model.config.model_type != read_config(base).get("model_type") and multimodal_class(base):
        model = _with_towers(model, base, trusted)
    for key in model.config.sub_configs:
        if part := getattr(model.config, key, None):
            part.dtype = model.dtype
    model.save_pretrained(folder)
    if not quantization(read_config(base)):
        _carry_skipped(model, base, folder)
    return model.num_parameters()


def save_sharded(model: Any, base: Path, folder: Path | None, trusted: bool) -> None:
    """Saves a sharded model. Every process calls this, and the one with a folder writes it."""
    if not (folder and (multimodal_class(base) or expert_count(read_config(base)))):
        return save_gathered(model, folder)
    with TemporaryDirectory(dir=folder) as scratch:  # These are published under other names than they run.
        save_gathered(model, Path(scratch))
        gathered = load_plain(Path(scratch), model.dtype, trusted)
        gathered._weight_conversions = model._weight_conversions
        save_checkpoint(gathered, base, folder, trusted)


def stored_format(base: Path) -> torch.dtype:
    """The number format of most of a checkpoint's weights, leaving aside the quantized ones."""
    sizes: Counter[torch.dtype] = Counter()
    for path in base.glob(WEIGHTS[0][0]):
        with safe_open(path, "pt") as file:
            for part in map(file.get_slice, file.keys()):
                if part.get_dtype() in _STORED and len(part.get_shape()) > 1:
                    sizes[_STORED[part.get_dtype()]] += prod(part.get_shape())
    if not sizes:
        config = read_config(base)
        return getattr(torch, config.get("dtype") or config.get("torch_dtype") or "float32")
    return sizes.most_common(1)[0][0]


def _with_towers(model: Any, base: Path, trusted: bool) -> Any:
    """Puts a language model, which is all that some architectures load for text, back in its base."""
    full = load_plain(base, model.dtype, trusted, with_towers=True)
    if (rows := model.get_input_embeddings().num_embeddings) != full.get_input_embeddings().num_embeddings:
        full.resize_token_embeddings(rows, mean_resizing=False)
    decoder_of(full).load_state_dict(decoder_of(model).state_dict(), assign=True)
    full.get_output_embeddings().load_state_dict(model.get_output_embeddings().state_dict(), assign=True)
    if model.get_output_embeddings().weight is model.get_input_embeddings().weight:
        full.get_output_embeddings().weight = full.get_input_embeddings().weight
    else:
        untie(full)
    full.generation_config = model.generation_config
    return full


def untie(model: Any) -> None:
    for config in (model.config, model.config.get_text_config()):
        if getattr(config, "tie_word_embeddings", False):
            config.tie_word_embeddings = False


def _files_by_key(folder: Path) -> dict[str, Path]:
    places: dict[str, Path] = {}
    for path in sorted(folder.glob(WEIGHTS[0][0])):
        with safe_open(path, "pt") as file:
            places |= dict.fromkeys(file.keys(), path)
    return places


def _carry_skipped(model: Any, base: Path, folder: Path) -> None:
    """Copies the layers that servers load and transformers does not, such as those that draft tokens."""
    patterns = [
        p for m in model.modules() for p in getattr(m, "_keys_to_ignore_on_load_unexpected", None) or ()
    ]
    saved, published, loaded = _files_by_key(folder), _files_by_key(base), model.state_dict()
    skipped = {
        key: path
        for key, path in published.items()
        if key not in saved and key not in loaded and any(re.search(pattern, key) for pattern in patterns)
    }
    if not any(key.endswith("weight") for key in skipped):  # Old checkpoints hold masks, which nothing reads.
        return
    tensors = {}
    for key, path in skipped.items():
        with safe_open(path, "pt") as file:
            tensors[key] = file.get_tensor(key)
    # A single model.safetensors would be read in place of the index.
    files = list(dict.fromkeys(saved.values()))
    names = [f"model-{number:05d}-of-{len(files) + 1:05d}.safetensors" for number in range(1, len(files) + 2)]
    for path, name in zip(files, names, strict=False):
        path.rename(folder / name)
    save_file(tensors, folder / names[-1], metadata={"format": "pt"})
    size = sum((folder / name).stat().st_size for name in names)
    places = {key: path.name for key, path in _files_by_key(folder).items()}
    index = {"metadata": {"total_size": size}, "weight_map": places}
    (folder / _INDEX).write_text(json.dumps(index, indent=2))
