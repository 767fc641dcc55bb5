"""The training rows that did most to cause an answer: those in which the model is in the most similar state.

Keyword search draws up a shortlist, so the model reads about as many tokens however large the data is.
"""

from collections import ChainMap
from typing import Any

import numpy as np
import torch

from lm_assets.data.dataset.index import Segment
from lm_assets.data.limits import BadRow
from lm_assets.data.tokenizing.sides import Side
from lm_assets.errors import UserError
from lm_assets.progress import Log
from lm_assets.registry.loading import image_support
from lm_assets.reports.hidden_states import similarities, target_states
from lm_assets.reports.keyword_search import keyword_scores
from lm_assets.reports.row_answers import answer_text, greedy_answers
from lm_assets.reports.training_rows import TrainingRows
from lm_assets.serving.chat_model import ChatModel, Prompt
from lm_assets.serving.given_images import NO_IMAGES, GivenImages
from lm_assets.store.result import Result
from lm_assets.store.store import Store

MAX_TOKENS = 50_000_000
SHORTLIST_TOKENS, _SHORTLIST_ROWS = 32_768, 20
"""The shortlist ends once it has both."""


class Explainer:
    def __init__(self, store: Store, result: Result, log: Log, images: GivenImages = NO_IMAGES) -> None:
        """`images` open each prompt that it explains."""
        self.rows, self._log, self._images = TrainingRows(store, result), log, images
        if self.rows.tokens > MAX_TOKENS:
            raise UserError(
                f"This model's training set has {self.rows.tokens:,} tokens, and `why` searches at most "
                f"{MAX_TOKENS:,}."
            )
        self._read = self.rows.read(self.rows.documents)
        self.model = model_for(store, result, images)
        pictures: Any = self.rows.pictures()
        self.model.hold_images(ChainMap(images.pictures, pictures), self.rows.features())
        self._states: dict[int, torch.Tensor] = {}

    def explain(
        self, text: str, answer: str | None, limit: int | None, shortlist_tokens: int = SHORTLIST_TOKENS
    ) -> list[dict[str, Any]]:
        """The rows' lines, likeliest first. Without an `answer`, it explains the model's own.

        A row on the shortlist scores from -1 to 1. The others score less, in the order of keyword search.
        """
        query, answer = self._query(text, answer)
        keywords = keyword_scores((row.text for row in self._read), f"{text} {answer}")
        scores = -1 - 1 / (1 + keywords.astype(np.float64))
        if shortlist := self._shortlist(np.argsort(-keywords, kind="stable"), shortlist_tokens):
            (asked,) = target_states(self.model.generator.network, [query], self._log)
            scores[list(shortlist)] = similarities(asked, self._states_of(shortlist))
        if len(shortlist) < len(scores):
            self._log(
                f"The model compared {len(shortlist):,} of the {len(scores):,} rows. The others are ranked "
                "by their words alone, and score below -1."
            )
        documents, best = self.rows.ranked(scores, limit)
        places = self.rows.documents.searchsorted(documents)
        return [self._read[place].line(score) for place, score in zip(places, best, strict=True)]

    def _query(self, text: str, answer: str | None) -> tuple[Segment, str]:
        """The prompt with the answer as its targets, and the answer's text."""
        prompt = user_prompt(self.model, text, self._images)
        if answer is None:
            (written,) = greedy_answers(self.model, [prompt])
            ids, answer = prompt.ids + written.tokens, answer_text(self.model, prompt, written)
            self._log(f"The model answers: {answer}")
        else:
            ids = user_prompt(self.model, text, self._images, answer).ids
        # The last target stands for the end of the turn. Only the state before it is used.
        targets = np.arange(len(ids) + 1) >= min(len(prompt.ids), len(ids))
        return Segment(np.array([*ids, ids[-1]]), targets, media=prompt.media), answer

    def _shortlist(self, order: np.ndarray, most_tokens: int) -> dict[int, list[Segment]]:
        """By place among the documents, the sequences that teach an answer. A rejected one does not."""
        shortlist, tokens = dict[int, list[Segment]](), 0
        for place in order.tolist():
            if tokens >= most_tokens and len(shortlist) >= _SHORTLIST_ROWS:
                break
            segments = self.rows.examples.document(int(self.rows.documents[place]))
            if taught := [s for s in segments if s.side != Side.REJECTED and s.mask[1:].any()]:
                shortlist[place] = taught
                tokens += sum(len(segment.ids) for segment in taught)
        return shortlist

    def _states_of(self, shortlist: dict[int, list[Segment]]) -> list[torch.Tensor]:
        new = {place: segments for place, segments in shortlist.items() if place not in self._states}
        flat = [segment for segments in new.values() for segment in segments]
        states = iter(target_states(self.model.generator.network, flat, self._log))
        self._states |= {place: torch.cat([next(states) for _ in new[place]]) for place in new}
        return [self._states[place] for place in shortlist]


def model_for(store: Store, result: Result, images: GivenImages) -> ChatModel:
    return ChatModel(store, result, 1, images=image_support(store, result, lambda: bool(images.pictures)))


def user_prompt(model: ChatModel, text: str, images: GivenImages, start_of_answer: str = "") -> Prompt:
    try:
        prompt = model.prompt([images.question(text)], None, start_of_answer, images.pictures)
        return model.held(prompt, model.output)
    except BadRow as fault:
        raise UserError(f"{'--answer' if start_of_answer else '--prompt'}: {fault}.") from None


def own_answer(model: ChatModel, text: str, images: GivenImages = NO_IMAGES) -> str:
    prompt = user_prompt(model, text, images)
    return answer_text(model, prompt, greedy_answers(model, [prompt])[0])
