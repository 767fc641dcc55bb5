"""How many answers, and how many prompt tokens, the available memory lets generation take at once."""

import math

from lm_assets.inference.kv_cache import SPARE
from lm_assets.models.families.configs import text_config
from lm_assets.models.hardware.costs import Shape
from lm_assets.models.hardware.memory import available_bytes
from lm_assets.models.hardware.precision import torch_dtype
from lm_assets.models.network import Network
from lm_assets.models.quantized_experts import QuantizedStack

HEADROOM = 256
"""An answer starts only if the cache has room for each answer to write this many more tokens."""
LEAST_PREFILL = 64
"""A prompt is not cut into shorter pieces than this to save memory."""
# The share of the available memory that is planned with, and the share of that which a prefill may take.
_USABLE, _FOR_PREFILL = 0.9, 0.125
_FOR_PREFIXES = 0.25
# Working memory: for each logit that is sampled from, and for each attention score or entry of a mask.
_LOGIT_BYTES, _SCORE_BYTES, _MASK_BYTES = 40, 48, 6
# Limits that were lowered when memory ran out rise by this factor with each call, as the cause may be gone.
_RECOVERY = 1.05


class BatchLimits:
    """One generator's limits. Until `measure` is called, they allow a probe's two answers."""

    def __init__(self, network: Network) -> None:
        self._network, self._asked = network, 2
        self._bytes = self._most_answers = self._most_tokens = math.inf
        config = network.model.config.to_dict()
        self._vocabulary = network.model.config.get_text_config().vocab_size
        self.token_bytes = self._heads = self._activation_bytes = 0
        """`token_bytes` is what a token takes in the cache. A cache that knows better may set it."""
        if shape := Shape.of(config):
            self._heads = shape.heads
            self.token_bytes = shape.layers * 2 * shape.key_width * torch_dtype(network.precision).itemsize
            # In fp32, the inputs and outputs of an average block's matrices.
            values = sum((matrix.inputs + matrix.outputs) * matrix.used for matrix in shape.matrices)
            self._activation_bytes = 4 * values // shape.layers
        # Soft-capped attention holds all its scores.
        softcap = text_config(config).get("attn_logit_softcapping")
        self._pair_bytes = _MASK_BYTES + (12 * self._heads if softcap else 0)

    @property
    def answers(self) -> int:
        return int(min(self._asked, self._most_answers))

    def measure(self, answers: int, prefix_bytes: int = 0) -> None:
        """Starts a call that may write this many answers at once. Only kept prefixes may be in memory."""
        network, self._asked = self._network, answers
        self._most_answers *= _RECOVERY
        self._most_tokens *= _RECOVERY
        trained = sum(weight.numel() for weight in network.model.parameters() if weight.requires_grad)
        copies = 0 if network.precision == "fp32" or network.sharded else 2 * trained  # Autocast keeps them.
        stacks = [module for module in network.model.modules() if isinstance(module, QuantizedStack)]
        copies += 2 * max((stack.shape.numel() * stack.dtype.itemsize for stack in stacks), default=0)
        usable = max(_USABLE * (available_bytes(network.device) + prefix_bytes - copies), 1)
        # In coarse steps, so that a resumed run with a little more or less memory forms the same batches.
        self._bytes = 2 ** (math.floor(4 * math.log2(usable)) / 4)

    def holds(self, cached_tokens: int, answers: int, longest: int) -> bool:
        """Whether memory holds a cache of so many tokens, and a step of so many answers."""
        return self._spare_bytes(cached_tokens, answers, longest) >= 0

    def prefix_bytes(self, cached_tokens: int, answers: int, longest: int) -> float:
        """What kept prefixes may take beside such a batch, which comes first."""
        return max(min(self._spare_bytes(cached_tokens, answers, longest), self._bytes * _FOR_PREFIXES), 0)

    def _spare_bytes(self, cached_tokens: int, answers: int, longest: int) -> float:
        step = answers * (self._vocabulary * _LOGIT_BYTES + longest * self._heads * _SCORE_BYTES)
        return self._bytes * (1 - _FOR_PREFILL) - cached_tokens * self.token_bytes * (1 + SPARE) - step

    def prefill_tokens(self, longest: int) -> float:
        """The most tokens that memory allows in one pass, if they attend to at most `longest`."""
        fitting = self._bytes * _FOR_PREFILL / (self._activation_bytes + longest * self._pair_bytes)
        return max(min(fitting, self._most_tokens), LEAST_PREFILL)

    def halve(self, answers: int, prefill_tokens: int) -> bool:
        """Lowers the limits below a pass that ran out of memory. False if no pass can be smaller."""
        if answers > 1:
            self._most_answers = answers // 2
        if prefill_tokens > LEAST_PREFILL:
            self._most_tokens = prefill_tokens // 2
        return answers > 1 or prefill_tokens > LEAST_PREFILL

    def restore(self) -> None:
        """Undoes all halving."""
        self._most_answers = self._most_tokens = math.inf
