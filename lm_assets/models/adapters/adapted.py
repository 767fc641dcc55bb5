"""Puts an adapter on a model, initialises it, and saves it as a plain peft folder."""

import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from peft import AdaLoraConfig, LoraConfig, get_peft_model, get_peft_model_state_dict
from safetensors.torch import save_file
from torch import nn
from transformers.pytorch_utils import Conv1D

from lm_assets.errors import UserError
from lm_assets.models.adapters.target_layers import matching, only_linear, widths
from lm_assets.models.families.structure import BareWeight, language_modules
from lm_assets.models.kernels.fused_blocks import fuse
from lm_assets.models.quantized_linear import dequantized
from lm_assets.recipe.schema import Adapter

Rows = dict[str, torch.Tensor]
"""The first values of each layer's A, as a (rank, input width) matrix. A layer of rank 0 is absent."""

_SUBTRACTS_FROM_BASE = ("pissa", "olora")


class NewAdapter:
    """Changes `model` in place, so whatever already runs it now runs the adapter too."""

    def __init__(
        self,
        model: Any,
        adapter: Adapter,
        targets: dict[str, Any],
        rows: Rows | None,
        new_tokens: list[int],
        steps: int,
        tower: Mapping[str, Any] = {},
        projectors: Sequence[str] = (),
    ) -> None:
        """EVA skips the layers in `tower`, which get the plain rank. `projectors` are trained in full."""
        self.adapter, linear = adapter, only_linear(targets)
        ranks = {name: adapter.rank for name in linear}
        if rows is not None and adapter.redistributes:
            ranks = {name: len(rows[name]) for name in linear if name in rows}
        ranks, targets = ranks | dict.fromkeys(tower, adapter.rank), {**targets, **tower}
        if adapter.initialisation in (*_SUBTRACTS_FROM_BASE, "loftq"):
            ranks = {name: min(rank, *widths(targets[name])) for name, rank in ranks.items()}
        self.untargeted = [name for name in linear if name not in ranks]
        alphas = {name: self._alpha(rank) for name, rank in ranks.items()}
        # Experts and routers take no part in EVA. As in peft, two matrices in one have twice the rank.
        bare = {name: weight for name, weight in targets.items() if isinstance(weight, BareWeight)}
        self._bare_ranks = {name: adapter.rank * weight.matrices for name, weight in bare.items()}
        self._bare_alphas = {name: self._proportional_alpha(rank) for name, rank in self._bare_ranks.items()}
        fully_trained = sorted(
            {*matching("also_train", adapter.also_train, language_modules(model)), *projectors}
        )
        self._common = {
            "task_type": "CAUSAL_LM",
            # peft refuses dropout beside bare weights, also when it only loads them.
            "lora_dropout": 0.0 if bare else adapter.dropout,
            "fan_in_fan_out": any(isinstance(layer, Conv1D) for layer in targets.values()),
            "modules_to_save": fully_trained or None,
            "trainable_token_indices": _token_rows(model, new_tokens, fully_trained),
        }
        special = {
            "gaussian": "gaussian",
            "olora": "olora",
            "pissa": f"pissa_niter_{adapter.niter}" if adapter.niter else "pissa",
        }
        init = special.get(adapter.initialisation, True)
        # peft would try these initialisations on the bare weights too.
        init_later = bare and adapter.initialisation in _SUBTRACTS_FROM_BASE
        if adapter.type == "adalora":
            config = AdaLoraConfig(target_modules=list(ranks), **_adalora(adapter, steps), **self._common)
        else:
            config = self._lora_config(ranks, alphas, True if init_later else init)
        self.peft = get_peft_model(model, config)
        self.layers = {name: model.get_submodule(name) for name in ranks}
        for layer in self.layers.values():
            if init_later:
                layer.olora_init("default") if init == "olora" else layer.pissa_init("default", init)
            if bare and adapter.dropout:
                layer.lora_dropout["default"] = nn.Dropout(adapter.dropout)
        train_in_fp32(model)
        if rows is not None and adapter.initialisation == "eva":
            for name in self.layers.keys() & rows.keys():
                copied = rows[name][: adapter.eva.init_components]
                self.layers[name].lora_A["default"].weight.data[: len(copied)] = copied
        subtracted = self.layers if adapter.initialisation in _SUBTRACTS_FROM_BASE else {}
        self._initial = {
            name: [f.clone() for f in self._factors(layer)[:2]] for name, layer in subtracted.items()
        }
        fuse(model)

    @torch.no_grad()
    def correct_quantization(self, original: Callable[[str], Any]) -> None:
        """LoftQ with one iteration: the adapter starts as what rounding to 4 bits took away."""
        for name, layer in self.layers.items():
            rounded = dequantized(layer.base_layer).float()
            exact = original(name).weight.T if isinstance(original(name), Conv1D) else original(name).weight
            left, values, right = torch.linalg.svd(exact.to(rounded) - rounded, full_matrices=False)
            rank, scale = layer.r["default"], layer.scaling["default"]
            root = (values[:rank] / scale).sqrt()
            down, up = root[:, None] * right[:rank], left[:, :rank] * root
            layer.lora_A["default"].weight.copy_(down)
            layer.lora_B["default"].weight.copy_(up)
            if self.adapter.type == "dora":
                layer.lora_magnitude_vector["default"].weight.copy_((rounded + scale * up @ down).norm(dim=1))

    def save(self, folder: Path, base: str, revision: str | None) -> dict[str, int]:
        """Saves a plain LoRA or DoRA for the unchanged base, however it was trained. Returns the ranks."""
        config = self.peft.peft_config["default"]
        pattern, config.rank_pattern = config.rank_pattern, None if self.adapter.type == "adalora" else {}
        weights = adapter_weights(self.peft)
        config.rank_pattern = pattern  # AdaLoRA's pruning goes by it, if the run goes on.
        factors = tuple(f"base_model.model.{name}.lora_{x}" for name in self.layers for x in "ABE")
        weights = {key: value for key, value in weights.items() if not key.startswith(factors)}
        ranks, alphas, trained = {}, {}, dict.fromkeys(self.untargeted, 0)
        for name, layer in self.layers.items():
            down, up, scale = self._factors(layer)
            trained[name] = len(down)
            if name in self._initial:
                first_down, first_up = self._initial[name]  # Their product was taken out of the base.
                down, up = torch.cat([down, first_down]), torch.cat([up, -first_up], 1)
            if len(down):
                ranks[name] = len(down)
                divisor = math.sqrt(len(down)) if self.adapter.type == "rslora" else len(down)
                alphas[name] = round(scale * divisor, 10)
                weights[f"base_model.model.{name}.lora_A.weight"] = down
                weights[f"base_model.model.{name}.lora_B.weight"] = up
        save_adapter(self._lora_config(ranks, alphas, True), weights, folder, base, revision)
        return trained | self._bare_ranks

    def _alpha(self, rank: int) -> float:
        if self.adapter.eva.alpha_scaling == "constant":
            return self.adapter.alpha
        return self._proportional_alpha(rank)

    def _proportional_alpha(self, rank: int) -> float:
        """The alpha that gives a layer of this rank the scale of the recipe's rank and alpha."""
        power = 0.5 if self.adapter.type == "rslora" else 1
        return self.adapter.alpha * (rank / self.adapter.rank) ** power

    def _lora_config(self, ranks: dict[str, int], alphas: dict[str, float], init: Any) -> Any:
        rank, alpha, modules = self.adapter.rank, self.adapter.alpha, list(ranks)
        ranks, alphas = ranks | self._bare_ranks, alphas | self._bare_alphas
        if len(pairs := {(ranks[name], alphas[name]) for name in ranks}) == 1:
            rank, alpha = pairs.pop()
        return LoraConfig(
            target_modules=modules,
            target_parameters=list(self._bare_ranks) or None,
            r=rank,
            lora_alpha=int(alpha) if alpha % 1 == 0 else alpha,
            rank_pattern={name: value for name, value in ranks.items() if value != rank},
            alpha_pattern={name: value for name, value in alphas.items() if value != alpha},
            use_dora=self.adapter.type == "dora",
            use_rslora=self.adapter.type == "rslora",
            init_lora_weights=init,
            **self._common,
        )

    def _factors(self, layer: Any) -> tuple[torch.Tensor, torch.Tensor, float]:
        scale = layer.scaling["default"]
        if self.adapter.type != "adalora":
            return layer.lora_A["default"].weight.data, layer.lora_B["default"].weight.data, scale
        down, up, values = (getattr(layer, f"lora_{x}")["default"].data for x in "ABE")
        alive = values[:, 0] != 0
        if not any(other.lora_E["default"].any() for other in self.layers.values()):
            alive = ~alive  # Nothing has been learned yet, and peft cannot load an adapter with no layer.
        return (down * values)[alive], up[:, alive], scale / (float(layer.ranknum["default"]) + 1e-5)


def train_in_fp32(model: Any) -> None:
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()


def adapter_weights(peft: Any) -> dict[str, torch.Tensor]:
    return get_peft_model_state_dict(peft, save_embedding_layers=False)


def save_adapter(
    config: Any, weights: dict[str, torch.Tensor], folder: Path, base: str, revision: str | None
) -> None:
    config.base_model_name_or_path, config.revision, config.inference_mode = base, revision, True
    # peft would write a set in an order that differs from one process to the next.
    vars(config).update({key: sorted(value) for key, value in vars(config).items() if isinstance(value, set)})
    config.save_pretrained(folder)
    tensors = {
        key: value.detach().cpu().clone(memory_format=torch.contiguous_format)
        for key, value in weights.items()
    }
    save_file(tensors, folder / "adapter_model.safetensors", metadata={"format": "pt"})


def _token_rows(model: Any, tokens: list[int], fully_trained: list[str]) -> dict[str, list[int]] | None:
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    tied = head.weight is embedding.weight
    names = [name for name, module in model.named_modules() if module is embedding or module is head]
    if tokens and tied and len(set(names) & set(fully_trained)) == 1:
        raise UserError(
            f"adapter.also_train: with `model.add_tokens`, name both {' and '.join(names)}, or neither."
        )
    partly = [name for name in names if name not in fully_trained]
    rows = {name: tokens for name in partly if not (tied and model.get_submodule(name) is head)}
    return rows if tokens and rows else None


def _adalora(adapter: Adapter, steps: int) -> dict[str, Any]:
    schedule = adapter.adalora
    warmup, final = schedule.phases(steps)
    if warmup + final >= steps - 1:
        raise UserError(
            f"adapter.adalora: {steps} steps leave none for pruning between `warmup_steps` ({warmup}) "
            f"and `final_steps` ({final}); train for longer, or lower them."
        )
    return {
        "init_r": schedule.initial_rank or max(round(1.5 * adapter.rank), adapter.rank + 1),
        "target_r": adapter.rank,
        "lora_alpha": adapter.alpha,
        "tinit": warmup,
        "tfinal": final,
        "deltaT": schedule.interval,
        "total_step": steps,
    }
