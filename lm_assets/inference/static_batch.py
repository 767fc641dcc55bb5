"""Writes answers in batches that run to their end, for a model with a recurrent state or a custom cache."""

from collections.abc import Callable
from itertools import islice
from typing import Any

import torch
from transformers import LogitsProcessorList, StoppingCriteriaList

from lm_assets.inference.sampling import Advance, Answer, Arrivals
from lm_assets.models.network import Network


class StaticBatch:
    """Generates through transformers. With `padded`, prompts of unequal lengths share a batch."""

    def __init__(
        self,
        network: Network,
        before_pass: Callable[[], Any],
        advance: Advance,
        size: int,
        padded: bool = False,
        cached: bool = True,
    ) -> None:
        self.network, self.before_pass, self.advance = network, before_pass, advance
        self.size, self.padded, self.cached = size, padded, cached

    def write(self, answers: list[Answer], arrivals: Arrivals = list) -> None:
        """Arrivals wait for the batch that runs, and then queue behind these answers."""

        def shape(answer: Answer) -> tuple[int, int]:
            # A lower limit may be the end of the model's context, which no row may be carried past.
            return answer.request.max_new_tokens, 0 if self.padded else len(answer.request.prompt)

        with self.network.model.register_forward_pre_hook(self._hook):
            while answers := [answer for answer in answers + arrivals() if not answer.done]:
                first = shape(answers[0])
                alike = list(islice((answer for answer in answers if shape(answer) == first), self.size))
                (self._generate if self.cached else self._recompute)(alike)

    def _hook(self, *_: Any) -> None:
        self.before_pass()

    def _generate(self, answers: list[Answer]) -> None:
        prompts, device = [answer.request.prompt for answer in answers], self.network.device
        width = max(map(len, prompts))
        padded = [prompt[:1] * (width - len(prompt)) + prompt for prompt in prompts]
        mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]

        def choose(_: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
            return torch.full_like(logits, -torch.inf).scatter_(1, self._next(answers, logits), 0.0)

        def finished(*_: Any, **__: Any) -> torch.Tensor:
            return torch.tensor([answer.done for answer in answers], device=device)

        self.network.model.generate(
            input_ids=torch.tensor(padded, device=device),
            attention_mask=torch.tensor(mask, device=device),
            max_new_tokens=answers[0].request.max_new_tokens,
            logits_processor=LogitsProcessorList([choose]),
            stopping_criteria=StoppingCriteriaList([finished]),
            use_cache=True,
            synced_gpus=False,
            eos_token_id=None,
            # A model's defaults may sample, punish repeats or force a token.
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
        """Advances the unfinished answers, and returns each row's last token."""
        if going := [at for at, answer in enumerate(answers) if not answer.done]:
            self.advance([answers[at] for at in going], logits[going])
        last = [(answer.tokens or answer.request.prompt)[-1:] for answer in answers]
        return torch.tensor(last, device=logits.device)
