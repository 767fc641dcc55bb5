"""Writes answers in batches that run to their end, for a model with a recurrent state or a custom cache."""

from typing import Any

import torch
from transformers import LogitsProcessorList, StoppingCriteriaList

from lm_assets.inference.batch_limits import HEADROOM, BatchLimits
from lm_assets.inference.prompt_images import PromptImages, in_padded_passes
from lm_assets.inference.sampling import Advance, Answer, Arrivals, BeforePass
from lm_assets.models.batching.uploading import upload
from lm_assets.models.network import Network


class StaticBatch:
    """Generates through transformers. With `padded`, prompts of unequal lengths share a batch."""

    def __init__(
        self,
        network: Network,
        before_pass: BeforePass,
        advance: Advance,
        limits: BatchLimits,
        padded: bool = False,
        cached: bool = True,
    ) -> None:
        self.network, self.before_pass, self.advance = network, before_pass, advance
        self.limits, self.padded, self.cached = limits, padded, cached
        self.running: list[Answer] = []
        self.prefilling = 0
        """Always 0, since a prompt is never cut into pieces."""

    def write(self, answers: list[Answer], arrivals: Arrivals = list) -> None:
        """Arrivals wait for the batch that runs, and then queue behind these answers."""

        def shape(answer: Answer) -> tuple[int, int]:
            # A lower limit may be the end of the model's context, which no row may be carried past.
            return _tokens_left(answer), 0 if self.padded else len(_so_far(answer))

        with self.network.model.register_forward_pre_hook(self._hook):
            while answers := [answer for answer in answers + arrivals() if not answer.done]:
                first = shape(answers[0])
                self.running = self._fitting([answer for answer in answers if shape(answer) == first])
                (self._generate if self.cached else self._recompute)(self.running)

    def _fitting(self, answers: list[Answer]) -> list[Answer]:
        """As many of the first answers as memory holds, and at least one."""
        width, growth = 0, min(_tokens_left(answers[0]), HEADROOM)
        for count, answer in enumerate(answers := answers[: self.limits.answers], 1):
            width = max(width, len(_so_far(answer)))
            cached = self.limits.holds(count * (width + growth), count, width + growth)
            if count > 1 and not (cached and count * width <= self.limits.prefill_tokens(width)):
                return answers[: count - 1]
        return answers

    def _hook(self, *_: Any) -> None:
        self.before_pass([answer.request.adapter for answer in self.running])

    def _generate(self, answers: list[Answer]) -> None:
        prompts, device = [*map(_so_far, answers)], self.network.device
        width = max(map(len, prompts))
        ids = upload([prompt[:1] * (width - len(prompt)) + prompt for prompt in prompts], device)
        mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]

        def choose(_: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
            return torch.full_like(logits, -torch.inf).scatter_(1, self._next(answers, logits), 0.0)

        def finished(*_: Any, **__: Any) -> torch.Tensor:
            return upload([answer.done for answer in answers], device)

        with in_padded_passes(self._images(answers), ids, [width - len(prompt) for prompt in prompts]):
            self.network.model.generate(
                input_ids=ids,
                attention_mask=upload(mask, device),
                max_new_tokens=_tokens_left(answers[0]),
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
        ids = upload([*map(_so_far, answers)], self.network.device)
        images = self._images(answers)
        while not all(answer.done for answer in answers):
            with in_padded_passes(images, ids, [0] * len(answers)):
                logits = self.network.model(input_ids=ids, use_cache=False).logits[:, -1]
            ids = torch.cat([ids, self._next(answers, logits)], 1)

    def _images(self, answers: list[Answer]) -> list[PromptImages | None]:
        requests = {answer.request.identity: answer.request for answer in answers if answer.request.media}
        images = {identity: PromptImages(request, self.network) for identity, request in requests.items()}
        return [images.get(answer.request.identity) for answer in answers]

    def _next(self, answers: list[Answer], logits: torch.Tensor) -> torch.Tensor:
        """Advances the unfinished answers, and returns each row's last token."""
        if going := [at for at, answer in enumerate(answers) if not answer.done]:
            self.advance([answers[at] for at in going], logits[upload(going, logits.device)])
        last = [(answer.tokens or answer.request.prompt)[-1:] for answer in answers]
        return upload(last, logits.device)


def _so_far(answer: Answer) -> list[int]:
    return answer.request.prompt + answer.tokens


def _tokens_left(answer: Answer) -> int:
    return answer.request.max_new_tokens - len(answer.tokens)
