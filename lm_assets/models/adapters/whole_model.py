"""Puts an adapter that was trained on a causal class, such as Qwen3.5's, on the model with its tower."""

import json
import re
from pathlib import Path
from typing import Any

from peft import LoraConfig, PeftModel

_CAUSAL, _WHOLE = r"^model\.", "model.language_model."
_NAMING_LAYERS = (
    *("target_modules", "target_parameters", "modules_to_save"),
    *("rank_pattern", "alpha_pattern", "trainable_token_indices"),
)


def name_in_whole_model(name: str) -> str:
    return re.sub(_CAUSAL, _WHOLE, name)


def adapts_whole_model(trained: Path | None) -> bool:
    """Whether an adapter names its layers as the model with its towers does, unlike the causal class."""
    if not (trained and (path := trained / "adapter_config.json").exists()):
        return False
    config = json.loads(path.read_bytes())
    # A setting may be one pattern, a list of names, or a mapping from names.
    settings = filter(None, map(config.get, (*_NAMING_LAYERS, "exclude_modules")))
    names = (name for setting in settings for name in ([setting] if isinstance(setting, str) else setting))
    return any(".language_model." in name for name in names if isinstance(name, str))


def adapt_whole_model(model: Any, adapter: Path) -> Any:
    config = LoraConfig.from_pretrained(str(adapter))
    for key in _NAMING_LAYERS:
        if isinstance(names := getattr(config, key), dict):
            setattr(config, key, {name_in_whole_model(name): value for name, value in names.items()})
        elif isinstance(names, list | set):
            setattr(config, key, type(names)(map(name_in_whole_model, names)))
    return PeftModel.from_pretrained(model, adapter, config=config, key_mapping={_CAUSAL: _WHOLE})
