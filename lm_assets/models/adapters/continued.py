"""Puts an existing peft adapter on a model to train it further, and saves it in the form that it came in."""

from dataclasses import fields
from pathlib import Path
from typing import Any

from peft import LoraConfig, get_peft_model
from peft.tuners.lora import LoraLayer
from peft.utils import load_peft_weights

from lm_assets.errors import UserError
from lm_assets.models.adapters.adapted import adapter_weights, save_adapter, train_in_fp32
from lm_assets.models.families.layer_names import is_within
from lm_assets.models.kernels.fused_blocks import fuse

_KEY = "adapter.start_from"
# What a config may set. The fused layers and the exports know nothing of peft's other variants.
_KNOWN = {
    *("peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path", "revision"),
    *("inference_mode", "runtime_config", "init_lora_weights", "eva_config", "megatron_core"),
    *("r", "lora_alpha", "rank_pattern", "alpha_pattern", "lora_dropout", "use_rslora", "use_dora"),
    *("target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("modules_to_save", "trainable_token_indices", "ensure_weight_tying", "fan_in_fan_out"),
    "qalora_group_size",
}


class ContinuedAdapter:
    """Changes `model` in place, as `Adapted` does."""

    def __init__(self, model: Any, folder: Path, dropout: float = 0.0) -> None:
        head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
        try:
            self.config = config = LoraConfig.from_pretrained(str(folder))
            _require_known(config)
            self.saved_dropout = config.lora_dropout
            config.lora_dropout, config.inference_mode, config.init_lora_weights = dropout, False, True
            config.task_type, config.eva_config, config.base_model_name_or_path = "CAUSAL_LM", None, None
            self.peft = get_peft_model(model, config)
            train_in_fp32(model)
            renamed = getattr(model, "_checkpoint_conversion_mapping", {})
            report = self.peft.load_adapter(str(folder), "default", True, "cpu", key_mapping=renamed)
        except UserError:
            raise
        except Exception as error:
            raise _unfit(" ".join(str(error).split())[:400]) from None
        for lacking, keys in (("it", report.missing_keys), ("the model", report.unexpected_keys)):
            if keys:
                raise _unfit(f"{lacking} has no {keys[0].removeprefix('base_model.model.')}")
        self.layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, LoraLayer)}
        changed = [name for name in load_peft_weights(str(folder), "cpu") if self._is_of_base(name)]
        changed += [name for name in self.layers if self.layers[name].get_base_layer() in (head, embedding)]
        if changed:
            raise UserError(
                f"{_KEY}: changes {changed[0]}, which can be trained only through `modules_to_save`. "
                "Merge the adapter into its base, and name that in `model.name`."
            )
        fuse(model)

    @property
    def trained_rows(self) -> set[int] | None:
        """The tokens whose embeddings it trains, or None for all."""
        if hasattr(self.peft.get_input_embeddings(), "modules_to_save"):
            return None
        rows = self.config.trainable_token_indices or []
        return set().union(*rows.values()) if isinstance(rows, dict) else set(rows)

    def save(self, folder: Path, base: str, revision: str | None) -> dict[str, int]:
        """Returns the ranks."""
        save_adapter(self.config, adapter_weights(self.peft), folder, base, revision)
        return {name: layer.r["default"] for name, layer in self.layers.items()}

    def _is_of_base(self, key: str) -> bool:
        of_adapter = ".lora_" in key or "trainable_tokens" in key
        return not (of_adapter or is_within(key, self.config.modules_to_save or ()))


def _require_known(config: Any) -> None:
    plain = LoraConfig()
    for name in (entry.name for entry in fields(config) if entry.name not in _KNOWN):
        if (value := getattr(config, name)) and value != getattr(plain, name):
            raise UserError(
                f"{_KEY}: its config sets `{name}`, which cannot be trained here. "
                "Merge the adapter into its base, and name that in `model.name`."
            )


def _unfit(cause: str) -> UserError:
    return UserError(
        f"{_KEY}: cannot be put on this model ({cause}). Check that its files are complete, and that "
        "`model` names the base and the `add_tokens` that it was trained with."
    )
