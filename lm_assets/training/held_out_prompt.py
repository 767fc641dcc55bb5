"""One held-out prompt, answered greedily, so that a user sees what training changed."""

from typing import Any

import numpy as np

from lm_assets.data.dataset.index import Examples
from lm_assets.inference.generator import Generator
from lm_assets.inference.sampling import Request
from lm_assets.models.network import Network

_MOST_TOKENS = 96
_SEARCHED = 100


class HeldOutPrompt:
    def __init__(self, prompt: list[int], reference: list[int], room: int) -> None:
        self.prompt, self.reference, self.room = prompt, reference, room

    @classmethod
    def find(cls, examples: Examples) -> "HeldOutPrompt | None":
        for index in range(min(len(examples), _SEARCHED)):
            segment = examples[index][0]
            if start := int(segment.mask.argmax()):
                length = int(np.append(segment.mask[start:], False).argmin())
                room = min(_MOST_TOKENS, length + 16, examples.max_length - start)
                return cls(segment.ids[:start].tolist(), segment.ids[start : start + length].tolist(), room)
        return None

    def answer(self, network: Network, tokenizer: Any, stops: list[int]) -> str:
        (written,) = Generator(network, stops).answer([Request(self.prompt, self.room)])
        return tokenizer.decode(written.tokens, skip_special_tokens=True)
