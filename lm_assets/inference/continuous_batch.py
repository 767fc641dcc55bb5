"""Writes answers in one running batch: a prompt is computed once, and a finished answer gives up its slot."""

from collections import deque
from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate, groupby
from typing import Any

import torch

from lm_assets.inference import kv_cache
from lm_assets.inference.sampling import Advance, Answer, Arrivals
from lm_assets.models.batching.batches import idle_batch
from lm_assets.models.network import Network


class ContinuousBatch:
    """Generates from a model that can be packed. Answers to one prompt must be next to each other."""

    def __init__(self, network: Network, before_pass: Callable[[], Any], advance: Advance, size: int) -> None:
        self.network, self.before_pass, self.advance = network, before_pass, advance
        self.slots = kv_cache.Slots(size, network.device)
        self.running: list[Answer] = []
        """The unfinished answers, in the order of their slots."""
        self._blank = idle_batch(True, network.device)

    def write(self, answers: list[Answer], arrivals: Arrivals = list) -> None:
        size, decoder = self.slots.count, self.network.decoder
        waiting = deque(self._groups(answers))
        attention = decoder.config._attn_implementation
        decoder.set_attn_implementation(kv_cache.NAME)
        try:
            while waiting or self.running:
                # A pass over prompts holds up the others, so it waits until it has some slots to fill.
                if waiting and size - len(self.running) >= max(len(waiting[0]), size // 8):
                    self._admit(waiting)
                else:
                    self._continue()
                waiting += self._groups(arrivals())
                while waiting and all(answer.done for answer in waiting[0]):
                    waiting.popleft()
                self._retire()
        finally:
            decoder.set_attn_implementation(attention)

    def _groups(self, answers: list[Answer]) -> list[list[Answer]]:
        size = self.slots.count
        groups = [list(group) for _, group in groupby(answers, lambda answer: answer.request.prompt)]
        return [group[at : at + size] for group in groups for at in range(0, len(group), size)]

    def _admit(self, waiting: deque[list[Answer]]) -> None:
        first, prompts, slots = len(self.running), [], []
        spare = max(self.network.micro_batch_tokens, len(waiting[0][0].request.prompt))
        while waiting and (end := len(self.running) + len(waiting[0])) <= self.slots.count:
            if (spare := spare - len(prompt := waiting[0][0].request.prompt)) < 0:
                break
            prompts.append(prompt)
            slots.append(slice(len(self.running), end))
            self.running += waiting.popleft()
        self.slots.expect_prompts(lengths := [*map(len, prompts)], slots)
        ids, positions = [t for prompt in prompts for t in prompt], [at for n in lengths for at in range(n)]
        logits = self._logits(ids, positions, [end - 1 for end in accumulate(lengths)])
        owners = [at for at, span in enumerate(slots) for _ in range(span.start, span.stop)]
        self.advance(self.running[first:], logits[owners])

    def _continue(self) -> None:
        positions = [len(answer.request.prompt) + len(answer.tokens) - 1 for answer in self.running]
        self.slots.expect_tokens(positions)
        ids = [answer.tokens[-1] for answer in self.running]
        self.advance(self.running, self._logits(ids, positions, slice(None)))

    def _retire(self) -> None:
        """Drops the finished answers, and moves the last of the others into their slots."""
        going = [slot for slot, answer in enumerate(self.running) if not answer.done]
        if holes := sorted(set(range(len(going))).difference(going)):
            self.slots.move(moved := going[-len(holes) :], holes)
            for source, target in zip(moved, holes, strict=True):
                self.running[target] = self.running[source]
        del self.running[len(going) :]

    def _logits(self, ids: list[int], positions: list[int], wanted: list[int] | slice) -> torch.Tensor:
        both = torch.tensor([[ids], [positions]], device=self.network.device)
        inputs = {"input_ids": both[0], "position_ids": both[1], "use_cache": False, "slots": self.slots}
        self.before_pass()
        hidden, head = self.network.decode(replace(self._blank, inputs=inputs))
        return head(hidden[wanted])
