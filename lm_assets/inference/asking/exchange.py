"""What a teacher or a judge is asked, and what it replies."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from lm_assets.data.records.inline_thoughts import CLOSE, OPEN, thought_and_answer
from lm_assets.data.records.record import Message
from lm_assets.store.hashing import hash_value

Fault = Literal["cut off", "empty", "a refusal", "refused"]
"""`a refusal` is the model's or a filter's reply. A request that is `refused` never reached the model."""


@dataclass(frozen=True)
class ChatRequest:
    messages: list[Message]
    tools: list[Any] | None = None
    max_new_tokens: int = 1024
    temperature: float | None = 0.0
    """None means a server's default, and greedy decoding for a local model."""
    sample: int = 0
    """Tells apart several answers to one conversation."""

    @cached_property
    def key(self) -> str:
        """A hash of the request. It omits `max_new_tokens`, so a higher limit asks only what was cut off."""
        temperature = None if self.temperature is None else float(self.temperature)
        return hash_value([self.messages, self.tools, temperature, self.sample])


@dataclass(frozen=True)
class ChatReply:
    message: Message | None = None
    """Its `role` and `content`, with any `reasoning_content` and `tool_calls`. None where it has a fault."""
    fault: Fault | None = None
    detail: str = ""
    """Why the request was refused, or why the server broke off the reply. Such a reply is not kept."""
    tokens: int = 0
    """How many tokens were written, or 0 where the server does not say."""

    @classmethod
    def of(cls, message: Message, finished: bool, tokens: int) -> "ChatReply":
        thought, text = thought_and_answer(message)
        if not finished or (text.lstrip().startswith(OPEN) and CLOSE not in text):
            return cls(fault="cut off", tokens=tokens)
        if not (text.strip() or message.get("tool_calls")):
            return cls(fault="empty", tokens=tokens)
        more = {"reasoning_content": thought, "tool_calls": message.get("tool_calls")}
        reply = {"role": "assistant", "content": text} | {key: value for key, value in more.items() if value}
        return cls(reply, tokens=tokens)

    @property
    def text(self) -> str:
        """The reply's content, without the reasoning."""
        return self.message["content"] if self.message else ""

    @property
    def text_or_fault(self) -> str:
        """For a person to read: its text, or else why it has none, in brackets."""
        return self.text or f"({': '.join(filter(None, (self.fault, self.detail)))})"
