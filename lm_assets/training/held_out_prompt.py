"""One held-out prompt, answered greedily, so that a user sees what training changed."""

from typing import Any

import numpy as np

from lm_assets.data.dataset.index import Examples
from lm_assets.data.tokenizing.sides import Side
from lm_assets.inference.generator import Generator
from lm_assets.inference.sampling import Request
from lm_assets.models.network import Network

_MOST_TOKENS = 96
_SEARCHED = 100


class HeldOutPrompt:
    def __init__(self, prompt: list[int], reference: list[int] | str, room: int) -> None:
        self.prompt, self.reference, self.room = prompt, reference, room

    @classmethod
    def find(cls, examples: Examples) -> "HeldOutPrompt | None":
        for index in range(min(len(examples), _SEARCHED)):
            segment = examples[index][0]
            if segment.side != Side.REJECTED and (start := int(segment.mask.argmax())):
                length = int(np.append(segment.mask[start:], False).argmin())
                room = min(_MOST_TOKENS, length + 16, examples.max_length - start)
                return cls(segment.ids[:start].tolist(), segment.ids[start : start + length].tolist(), room)
        return None

    @classmethod
    def first(cls, prompts: Examples) -> "HeldOutPrompt | None":
        """Of rows that were read as prompts."""
        if not len(prompts):
            return None
        own = prompts.prompt(0)
        return cls(own.ids, own.reference or "", min(_MOST_TOKENS, prompts.max_length - len(own.ids)))

    def reference_text(self, tokenizer: Any) -> str:
        own = self.reference
        return own if isinstance(own, str) else tokenizer.decode(own, skip_special_tokens=True)

    def answer(self, network: Network, tokenizer: Any, stops: list[int]) -> str:
        (written,) = Generator(network, stops).answer([Request(self.prompt, self.room)])
        return tokenizer.decode(written.tokens, skip_special_tokens=True)
