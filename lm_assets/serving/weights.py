"""A loaded model with the generator that runs it. Several served adapters may share one."""

from typing import Any

import torch

from lm_assets.errors import UserError
from lm_assets.inference.generator import Generator
from lm_assets.inference.prefix_cache import PrefixCache
from lm_assets.inference.scheduler import Scheduler
from lm_assets.models.families.context import context_length
from lm_assets.models.frozen_vision import frozen_vision
from lm_assets.models.quantized_experts import QuantizedExperts
from lm_assets.serving.chat_format import ChatFormat

_UNSTATED_CONTEXT = 32_768


class Weights:
    def __init__(self, model: Any, chat: ChatFormat, batch_size: int, keep_prefixes: bool) -> None:
        """`batch_size` is the most answers that are written at once. `chat` is that of its first model."""
        if batch_size > 1 and model.device.type == "cpu":
            _to_fp32(model)
        self.vocabulary: int = model.get_output_embeddings().weight.shape[0]
        self.context = context_length(model.config.to_dict()) or _UNSTATED_CONTEXT
        cache = PrefixCache() if keep_prefixes else None
        self.generator = Generator.of(
            model, chat.stops, self.context, batch_size=batch_size, prefix_cache=cache
        )
        network, self.why_blind = self.generator.network, ""
        if processor := chat.encoder.images:
            try:
                network.vision = frozen_vision(network, processor, chat.transformers_tokenizer, {}, {})
            except UserError as error:  # It can still answer text.
                self.why_blind = str(error).rstrip(".")
        self.generator.answer([])  # It probes the model now, and not during the first request.
        self.scheduler = Scheduler(self.generator)


def _to_fp32(model: Any) -> None:
    """Converts the model. In bf16, a batch's shape changes rounding enough to change an answer."""
    for experts in [module for module in model.modules() if isinstance(module, QuantizedExperts)]:
        for name, stack in experts.quantized.items():  # Converting a placeholder would give it real memory.
            stack.dtype = torch.float32
            setattr(experts, name, stack.placeholder())
    torch.nn.Module.float(model)  # transformers' refuses 4-bit models, whose weights this leaves alone.
    for module in model.modules():
        if hasattr(module, "compute_dtype"):
            module.compute_dtype = torch.float32
