"""Has the model in training answer a step's prompts. Each process takes a share, and all get every answer."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from lm_assets.data.dataset.index import Examples, Prompt, Segment
from lm_assets.data.dataset.remote_examples import in_batches, read_ahead
from lm_assets.inference.generator import Generator
from lm_assets.inference.sampling import Request
from lm_assets.models.network import Network
from lm_assets.progress import Log, Progress
from lm_assets.recipe.schema import Objective

VALIDATION = 0
"""The step whose seed held-out prompts are sampled with. Training counts from 1."""
_ROWS_AT_ONCE = 64


@dataclass(frozen=True)
class Rollout:
    prompt: Prompt
    tokens: list[int]
    """With its stop token, which is learned too."""
    stopped: bool
    verdict: Any

    @property
    def segment(self) -> Segment:
        ids = np.array([*self.prompt.ids, *self.tokens], np.int64)
        return Segment(ids, np.arange(len(ids)) >= len(self.prompt.ids))


@dataclass(frozen=True)
class Sampler:
    generator: Generator
    settings: Objective
    seed: int

    def sample(
        self,
        step: int,
        examples: Examples,
        indices: list[int],
        count: int,
        judge: Callable[[Prompt, list[int]], Any] = lambda prompt, tokens: None,
    ) -> list[Rollout]:
        """`count` for each prompt in turn. `judge` runs in the process that sampled, and gives JSON."""
        group, prompts = self.generator.network.group, [examples.prompt(index) for index in indices]
        requests, asked = [], Counter[int]()
        for index, prompt in zip(indices, prompts, strict=True):
            room = min(self.settings.max_new_tokens, examples.max_length - len(prompt.ids))
            for _ in range(count):
                asked[index] += 1  # A small file may give a step the same row twice.
                seed = (step, index, asked[index], self.seed)
                requests.append((prompt, Request(prompt.ids, room, self.settings.temperature, seed)))
        first, last = (len(requests) * (group.process_rank + end) // group.world_size for end in (0, 1))
        share = requests[first:last]
        answers = self.generator.answer([request for _, request in share])
        own = [
            (answer.tokens, answer.stop, judge(prompt, answer.tokens))
            for (prompt, _), answer in zip(share, answers, strict=True)
        ]
        everyone = (entry for part in group.all_gather(own) for entry in part)
        return [
            Rollout(
                prompts[at // count], tokens if stop is None else [*tokens, stop], stop is not None, verdict
            )
            for at, (tokens, stop, verdict) in enumerate(everyone)
        ]


def in_parts(network: Network, examples: Examples, log: Log) -> Iterator[list[int]]:
    """All held-out rows, with the progress that is made through them."""
    progress, size = Progress(log, "Validating", len(examples)), _ROWS_AT_ONCE * network.group.world_size
    for part in read_ahead(examples, in_batches(range(len(examples)), size), network.group):
        yield list(part)
        progress.update(part[-1] + 1)
