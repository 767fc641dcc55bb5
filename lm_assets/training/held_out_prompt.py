"""One held-out prompt, answered greedily, so that a user sees what training changed."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from lm_assets.data.dataset.index import Examples
from lm_assets.data.images.media import Media
from lm_assets.data.tokenizing.sides import Side
from lm_assets.inference.generator import Generator
from lm_assets.inference.sampling import Request
from lm_assets.models.network import Network

_MOST_TOKENS = 96
_SEARCHED = 100


@dataclass(frozen=True)
class HeldOutPrompt:
    ids: list[int]
    reference: list[int] | str
    max_new_tokens: int
    media: tuple[Media, ...]

    @classmethod
    def from_targets(cls, examples: Examples) -> "HeldOutPrompt | None":
        """The tokens before the first target, in the first example that has any."""
        for index in range(min(len(examples), _SEARCHED)):
            segment = examples[index][0]
            if segment.side != Side.REJECTED and (start := int(segment.mask.argmax())):
                length = int(np.append(segment.mask[start:], False).argmin())
                limit = min(_MOST_TOKENS, length + 16, examples.max_length - start)
                prompt, reference = segment.cut(0, start), segment.ids[start : start + length]
                return cls(prompt.ids.tolist(), reference.tolist(), limit, prompt.media)
        return None

    @classmethod
    def from_prompts(cls, prompts: Examples) -> "HeldOutPrompt | None":
        """The first row, where the rows were read as prompts."""
        if not len(prompts):
            return None
        first = prompts.prompt(0)
        limit = min(_MOST_TOKENS, prompts.max_length - len(first.ids))
        return cls(first.ids, first.reference or "", limit, first.media)

    def answer(self, network: Network, tokenizer: Any, stops: list[int]) -> str:
        (answer,) = Generator(network, stops).answer(
            [Request(self.ids, self.max_new_tokens, media=self.media)]
        )
        return tokenizer.decode(answer.tokens, skip_special_tokens=True)

    def report(self, tokenizer: Any, before: str | None, after: str | None) -> dict[str, Any]:
        """The result's `held_out` metric, from the answers before and after training."""
        prompt, reference = (
            part if isinstance(part, str) else tokenizer.decode(part, skip_special_tokens=True)
            for part in (self.ids, self.reference)
        )
        images = {"images": [image.image for image in self.media]} if self.media else {}
        return {"prompt": prompt, "reference": reference, "before": before, "after": after, **images}
