"""Has the model in training answer a step's prompts. Each process takes a share, and all get every answer."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from lm_assets.data.dataset.index import Examples, Prompt, Segment
from lm_assets.inference.generator import Generator
from lm_assets.inference.sampling import Request
from lm_assets.recipe.schema import Objective

VALIDATION = 0
"""The step whose seed held-out prompts are sampled with. Training counts from 1."""
PROMPTS_AT_ONCE = 64
"""How many held-out prompts each process samples at a time."""


@dataclass(frozen=True)
class Rollout:
    prompt: Prompt
    tokens: list[int]
    """The answer, with its stop token, which is learned too."""
    stopped: bool
    rewards: list[float]

    @property
    def segment(self) -> Segment:
        ids = np.array([*self.prompt.ids, *self.tokens], np.int64)
        return Segment(ids, np.arange(len(ids)) >= len(self.prompt.ids), media=self.prompt.media)


@dataclass(frozen=True)
class Sampler:
    generator: Generator
    settings: Objective
    seed: int

    def sample(
        self,
        step: int,
        examples: Examples,
        indices: Sequence[int],
        count: int,
        score: Callable[[Prompt, list[int], bool], list[float]] = lambda prompt, tokens, stopped: [],
    ) -> list[Rollout]:
        """`count` answers to each prompt in turn. `score` runs in the process that sampled the answer."""
        group, prompts = self.generator.network.group, [examples.prompt(index) for index in indices]
        requests, asked = [], Counter[int]()
        for index, prompt in zip(indices, prompts, strict=True):
            limit = min(self.settings.max_new_tokens, examples.max_length - len(prompt.ids))
            for _ in range(count):
                asked[index] += 1  # A small file may give a step the same row twice.
                seed = (step, index, asked[index], self.seed)
                request = Request(prompt.ids, limit, self.settings.temperature, seed, media=prompt.media)
                requests.append((prompt, request))
        first, last = (len(requests) * (group.process_rank + end) // group.world_size for end in (0, 1))
        share = requests[first:last]
        answers = self.generator.answer([request for _, request in share])
        local = [
            (answer.tokens, answer.stop, score(prompt, answer.tokens, answer.stop is not None))
            for (prompt, _), answer in zip(share, answers, strict=True)
        ]
        gathered = (entry for part in group.all_gather(local) for entry in part)
        return [
            Rollout(prompt, tokens if stop is None else [*tokens, stop], stop is not None, rewards)
            for (prompt, _), (tokens, stop, rewards) in zip(requests, gathered, strict=True)
        ]
