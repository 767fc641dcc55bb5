"""A local teacher or judge: conversations in, replies out."""

from collections.abc import Callable
from typing import Any

from lm_assets.data.images.processor import ImageSetup
from lm_assets.data.limits import BadRow
from lm_assets.data.tokenizing.prompt_encoder import PromptEncoder
from lm_assets.inference.asking.exchange import ChatReply, ChatRequest
from lm_assets.inference.reply_reader import ReplyReader
from lm_assets.inference.sampler import Sampler
from lm_assets.inference.sampling import Answer, Request


class LocalChat:
    def __init__(self, tokenizer: Any, context: int, images: ImageSetup | None = None) -> None:
        self._encoder = PromptEncoder.for_prompts(tokenizer, images=images)
        self._reader, self._context = ReplyReader(tokenizer), context

    def answer(
        self,
        asked: list[ChatRequest],
        sampler_for: Callable[[int], Sampler],
        on_reply: Callable[[ChatRequest, ChatReply], Any],
    ) -> None:
        """Gives `on_reply` each reply as it ends. `sampler_for` is told how long a sequence may be."""
        answers: dict[Answer, ChatRequest] = {}
        for chat in asked:
            try:
                answers[Answer(self._request(chat))] = chat
            except BadRow as fault:
                on_reply(chat, ChatReply(fault="refused", detail=fault.cause))
        if answers:
            ordered = sorted(answers, key=lambda a: (-len(a.request.prompt), a.request.token_keys))
            sampler = sampler_for(max(len(a.request.prompt) + a.request.max_new_tokens for a in answers))
            sampler.write(ordered, lambda a: on_reply(answers[a], self._reply(a, answers[a].tools)))

    def _request(self, asked: ChatRequest) -> Request:
        cue = self._reader.form.unprompted
        _, ids, media = self._encoder.prompt_with_media(asked.messages, asked.tools, cue)
        if len(ids) >= self._context:
            raise BadRow(f"its {len(ids):,} tokens fill the context of {self._context:,}")
        limit = min(asked.max_new_tokens, self._context - len(ids))
        return Request(ids, limit, asked.temperature or 0.0, (int(asked.key[:15], 16),), media=media)

    def _reply(self, answer: Answer, tools: list[Any] | None) -> ChatReply:
        opened, finished = self._reader.opens_thought(answer.request.prompt), answer.stop is not None
        parts = self._reader.read(answer.tokens, opened, tools, not finished)
        return ChatReply.of(parts.as_message(), finished, len(answer.sampled))
