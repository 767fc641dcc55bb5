"""A conversation as the tokens that the model read and wrote.

Rendering a reply again may change its tokens, so the next prompt is the sampled ids with the tokens of the
tools' results after them. Where the chat template rewrites earlier turns, a new sequence begins instead.
"""

import json
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from lm_assets.data.dataset.index import Segment
from lm_assets.data.images.media import Media
from lm_assets.data.images.processor import ImageSetup
from lm_assets.data.limits import BadRow
from lm_assets.data.records.record import Message
from lm_assets.data.tokenizing.chat_template import QUESTION, probe_call
from lm_assets.data.tokenizing.prompt_encoder import PromptEncoder
from lm_assets.errors import UserError
from lm_assets.inference.call_syntax import Call
from lm_assets.inference.reply_form import Parts
from lm_assets.inference.reply_reader import ReplyReader

# The model may write these whatever the template has a place for.
_DROPPED = ("reasoning", "call_text")
_REMEMBERED = 256
_STAND_IN_TOOL = "unknown"


class Rendered(NamedTuple):
    text: str
    ids: list[int]
    media: tuple[Media, ...] = ()


class TurnFormat:
    """How one model's conversations with one set of tools become tokens, and its tokens replies."""

    def __init__(
        self,
        tokenizer: Any,
        tools: list[Any],
        special_tokens: str = "auto",
        allow_dropping: Sequence[str] = (),
        images: ImageSetup | None = None,
    ) -> None:
        dropped = (*allow_dropping, *_DROPPED)
        self._encoder = PromptEncoder.for_prompts(tokenizer, (), special_tokens, dropped, images)
        self._reader, self._tools = ReplyReader(tokenizer), tools or None
        # The rollouts of a group often agree for a turn or two.
        self._prompt = lru_cache(_REMEMBERED)(self._render_prompt)
        self._through_reply = lru_cache(_REMEMBERED)(self._render_through_reply)

    def check(self) -> None:
        """Raises unless the template can show the tools, a call and its result."""
        if not self._tools:
            return
        name = self._tools[0]["function"]["name"]
        calling = Parts(calls=[Call(name, {})]).as_message()
        result = {
            "role": "tool",
            "name": name,
            "tool_call_id": calling["tool_calls"][0]["id"],
            "content": "Done",
        }
        try:
            self.prompt([QUESTION, calling, result])
            cause = None if self._reader.form.calls else "its calls cannot be read back"
        except BadRow as fault:
            cause = fault.cause
        if cause:
            raise UserError(
                f"The model's chat template cannot call tools: {cause}. Set `data.template` to one that "
                "can, such as `chatml`, and teach the model its calls first, as "
                "`lm-assets init --example agent` does. If the system message describes the tools, and the "
                "template has a place for calls, set `data.allow_dropping: [tools]`."
            )

    def prompt(self, messages: list[Message]) -> Rendered:
        """What `serve` gives the model after these messages. Raises `BadRow`."""
        return self._prompt(json.dumps(messages))

    def through_reply(self, messages: list[Message]) -> Rendered:
        """Messages that end in a reply, as the template writes them, up to the reply's stop token."""
        return self._through_reply(json.dumps(messages))

    def read(self, prompt: list[int], tokens: list[int], cut_off: bool) -> tuple[Parts, bool]:
        """A reply, and whether it starts a call that cannot be read."""
        reply = self._reader.read(tokens, self._reader.opens_thought(prompt), self._tools, cut_off)
        return reply, bool(self._tools) and any(tag in reply.content for tag in self._reader.form.call_tags)

    def _render_prompt(self, messages: str) -> Rendered:
        cue = self._reader.form.unprompted
        return Rendered(*self._encoder.prompt_with_media(json.loads(messages), self._tools, cue))

    def _render_through_reply(self, messages: str) -> Rendered:
        return Rendered(*self._encoder.through_last_reply(json.loads(messages), self._tools))


class Transcript:
    def __init__(self, turns: TurnFormat, messages: list[Message]) -> None:
        """Raises `BadRow` if the template refuses the messages."""
        self._turns, self._messages, self._served = turns, list(messages), turns.prompt(messages)
        self._finished: list[Segment] = []
        self.ids: list[int]
        """The current sequence. Before a reply, it is the prompt."""
        self._sampled: list[bool]
        self._begin()

    @property
    def segments(self) -> list[Segment]:
        """Its sequences so far. Each ends in a sampled token."""
        if True not in self._sampled:
            return self._finished
        end = len(self._sampled) - self._sampled[::-1].index(True)
        last = Segment(np.array(self.ids[:end], np.int64), np.array(self._sampled[:end]), media=self.media)
        return [*self._finished, last]

    def add_sampled(self, tokens: list[int]) -> None:
        self.ids, self._sampled = self.ids + tokens, self._sampled + [True] * len(tokens)

    def add_results(self, messages: list[Message]) -> None:
        """Makes `ids` the next prompt. `messages` ends in the reply and its results. Raises `BadRow`."""
        reply, *results = messages[len(self._messages) :]
        try:
            served = self._turns.prompt([*self._messages, reply, *results])
        except BadRow:
            if "tool_call_id" in results[-1]:
                raise
            reply, results[-1] = _with_stand_in_call(reply, results[-1], len(messages))
            served = self._turns.prompt([*self._messages, reply, *results])
        following = self._following(reply, served)
        self._messages, self._served = [*self._messages, reply, *results], served
        if following is None:
            self._finished = self.segments
            self._begin()
        else:
            self.ids, self._sampled = self.ids + following, self._sampled + [False] * len(following)

    def _begin(self) -> None:
        self.ids, self.media = self._served.ids, self._served.media
        self._sampled = [False] * len(self.ids)

    def _following(self, reply: Message, served: Rendered) -> list[int] | None:
        """The next prompt's tokens after the reply's stop token. None if it has other tokens before that."""
        with suppress(BadRow):
            written = self._turns.through_reply([*self._messages, reply])
            keeps_history = written.text.startswith(self._served.text) and written.ids[-1] == self.ids[-1]
            if keeps_history and served.ids[: len(written.ids)] == written.ids:
                return served.ids[len(written.ids) :]
        return None


def _with_stand_in_call(reply: Message, result: Message, number: int) -> tuple[Message, Message]:
    """For a template that takes a result only after a call, where the reply's own call could not be read."""
    call = probe_call(_STAND_IN_TOOL, {}, 90_000 + number)
    calling = reply | {"tool_calls": [*reply.get("tool_calls", ()), call]}
    return calling, result | {"name": _STAND_IN_TOOL, "tool_call_id": call["id"]}
