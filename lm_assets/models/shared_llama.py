"""A Llama whose layers share their seven matrices, each layer adding a low-rank term of its own.

Importing this module registers the architecture. It is also copied beside saved weights, so it
imports nothing from lm_assets.
"""

from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

PROJECTIONS = {
    "self_attn": ("q_proj", "k_proj", "v_proj", "o_proj"),
    "mlp": ("gate_proj", "up_proj", "down_proj"),
}


class SharedLlamaConfig(LlamaConfig):
    model_type = "shared_llama"
    shared_rank: int = 8
    shared_alpha: float | int = 1.0


class SharedProjection(nn.Module):
    def __init__(self, shared: nn.Linear, rank: int, alpha: float) -> None:
        super().__init__()
        self.down = nn.Linear(shared.in_features, rank, bias=False)
        self.up = nn.Linear(rank, shared.out_features, bias=False)
        self.scale = alpha / rank
        self.shared = (shared,)  # The tuple hides it from the state dict, so it is saved once.

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.shared[0](x) + self.up(self.down(x) * self.scale)


class SharedLlamaForCausalLM(LlamaForCausalLM):
    config_class = SharedLlamaConfig

    def __init__(self, config: SharedLlamaConfig) -> None:
        if config.attention_bias or config.mlp_bias:
            raise ValueError("a shared-weight Llama has no biases")
        super().__init__(config)
        self.shared = nn.ModuleDict()
        for layer in self.model.layers:
            for block_name, names in PROJECTIONS.items():
                block = getattr(layer, block_name)
                for name in names:
                    if name not in self.shared:
                        self.shared[name] = getattr(block, name)
                    matrix = getattr(self.shared, name)
                    setattr(block, name, SharedProjection(matrix, config.shared_rank, config.shared_alpha))
        self.post_init()

    @torch.no_grad()
    def to_llama(self) -> Any:
        """A plain Llama with the same outputs."""
        ours = ("model_type", "shared_rank", "shared_alpha", "auto_map", "architectures")
        config = LlamaConfig(
            **{key: value for key, value in self.config.to_dict().items() if key not in ours}
        )
        plain = LlamaForCausalLM(config)
        weights = self.state_dict()
        for name, module in self.named_modules():
            if isinstance(module, SharedProjection):
                own = module.scale * module.up.weight @ module.down.weight
                weights[f"{name}.weight"] = module.shared[0].weight + own
        plain.load_state_dict({name: weights[name] for name in plain.state_dict()})
        plain.generation_config = self.generation_config
        return plain


AutoConfig.register("shared_llama", SharedLlamaConfig, exist_ok=True)
AutoModelForCausalLM.register(SharedLlamaConfig, SharedLlamaForCausalLM, exist_ok=True)
SharedLlamaConfig.register_for_auto_class()
SharedLlamaForCausalLM.register_for_auto_class("AutoModelForCausalLM")
