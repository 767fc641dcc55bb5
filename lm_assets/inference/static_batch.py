"""Writes answers in batches that run to their end, for a model with a state or a cache of its own."""

from collections.abc import Callable
from itertools import islice
from typing import Any

import torch
from transformers import LogitsProcessorList, StoppingCriteriaList

from lm_assets.inference.sampling import Advance, Answer, Arrivals
from lm_assets.models.network import Network


class StaticBatch:
    """Through transformers' `generate`. With `padded`, prompts of unequal lengths share a batch."""

    def __init__(
        self,
        network: Network,
        announce: Callable[[], Any],
        advance: Advance,
        width: int,
        padded: bool = False,
        cached: bool = True,
    ) -> None:
        self.network, self.announce, self.advance = network, announce, advance
        self.width, self.padded, self.cached = width, padded, cached

    def write(self, answers: list[Answer], arrivals: Arrivals = list) -> None:
        """Arrivals wait for the batch that runs, and then queue behind these answers."""

        def shape(answer: Answer) -> tuple[int, int]:
            # A shorter room may be the end of the model's context, which no row may be carried past.
            return answer.request.room, 0 if self.padded else len(answer.request.prompt)

        with self.network.model.register_forward_pre_hook(self._before_pass):
            while answers := [answer for answer in answers + arrivals() if not answer.done]:
                first = shape(answers[0])
                alike = list(islice((answer for answer in answers if shape(answer) == first), self.width))
                (self._generate if self.cached else self._recompute)(alike)

    def _before_pass(self, *_: Any) -> None:
        self.announce()

    def _generate(self, answers: list[Answer]) -> None:
        prompts, device = [answer.request.prompt for answer in answers], self.network.device
        width = max(map(len, prompts))

        def choose(_: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
            return torch.full_like(logits, -torch.inf).scatter_(1, self._next(answers, logits), 0.0)

        def finished(*_: Any, **__: Any) -> torch.Tensor:
            return torch.tensor([answer.done for answer in answers], device=device)

        self.network.model.generate(
            input_ids=torch.tensor([own[:1] * (width - len(own)) + own for own in prompts], device=device),
            attention_mask=torch.tensor(
                [[0] * (width - len(own)) + [1] * len(own) for own in prompts], device=device
            ),
            max_new_tokens=answers[0].request.room,
            logits_processor=LogitsProcessorList([choose]),
            stopping_criteria=StoppingCriteriaList([finished]),
            use_cache=True,
            synced_gpus=False,
            eos_token_id=None,
            # A model's own defaults may sample, punish repeats or force a token.
            do_sample=False,
            num_beams=1,
            repetition_penalty=1.0,
            no_repeat_ngram_size=0,
            forced_eos_token_id=None,
        )

    def _recompute(self, answers: list[Answer]) -> None:
        ids = torch.tensor([answer.request.prompt for answer in answers], device=self.network.device)
        while not all(answer.done for answer in answers):
            logits = self.network.model(input_ids=ids, use_cache=False).logits[:, -1]
            ids = torch.cat([ids, self._next(answers, logits)], 1)

    def _next(self, answers: list[Answer], logits: torch.Tensor) -> torch.Tensor:
        """A finished row is given any token."""
        if going := [at for at, answer in enumerate(answers) if not answer.done]:
            self.advance([answers[at] for at in going], logits[going])
        last = [(answer.tokens or answer.request.prompt)[-1:] for answer in answers]
        return torch.tensor(last, device=logits.device)
