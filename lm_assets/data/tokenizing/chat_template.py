"""Renders a conversation with any chat template, and learns from probes how its replies start and end."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from lm_assets.data.limits import BadRow
from lm_assets.data.records.record import IMAGE_MARK, Message, content_parts
from lm_assets.errors import UserError, first_line
from lm_assets.importing import IMPORT_LOCK

Span = tuple[int, int]

STAND_IN, THOUGHT, FUNCTION, RESULT = (
    f"Zq7{word}7qZ" for word in ("standin", "thought", "function", "result")
)
_REASONING = frozenset(("reasoning_content", "thinking", "reasoning"))
"""transformers gives each of these to a template under the other names too."""
QUESTION: Message = {"role": "user", "content": "Hi"}
ANSWER: Message = {"role": "assistant", "content": STAND_IN}


def probe_call(name: str, arguments: Any, number: int = 0) -> dict[str, Any]:
    """Some templates take only ids of nine letters and digits."""
    return {"type": "function", "id": f"call{number:05}", "function": {"name": name, "arguments": arguments}}


def probe_tool(name: str) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
    return {
        "type": "function",
        "function": {"name": name, "description": "A tool.", "parameters": parameters},
    }


class TemplateRefusal(BadRow):
    """The template itself raised an error."""

    def __init__(self, reason: str) -> None:
        self.reason = reason
        super().__init__(f"the chat template refuses it ({reason})", "mend the row, or set `data.template`")


@lru_cache(maxsize=8)
def _renderer(source: str) -> Callable[..., str]:
    """Renders with transformers' compiled template, skipping a copy of the messages that doubles the time."""
    with IMPORT_LOCK:
        from transformers.utils import chat_template_utils

    compiled = chat_template_utils._compile_jinja_template(source)

    def render(messages: list[Message], **variables: Any) -> str:
        if all(map(_REASONING.isdisjoint, messages)):
            return compiled.render(messages=messages, documents=None, **variables)
        return chat_template_utils.render_jinja_template([messages], chat_template=source, **variables)[0][0]

    return render


def _typed(message: Message) -> Message:
    """The message with its content as parts, in the form that a processor's template takes."""
    content = message["content"]
    images = [{"type": "image"}] * content.count(IMAGE_MARK) if "images" in message else []
    parts = content_parts(content, images) if images else [{"type": "text", "text": content}]
    return {key: value for key, value in message.items() if key != "images"} | {"content": parts}


@dataclass
class ChatTemplate:
    source: str | dict[str, str]
    """Some tokenizers keep a second template for conversations with tools."""
    variables: dict[str, Any]
    added_tokens: list[str]
    takes_images: bool = False

    @classmethod
    def of(cls, tokenizer: Any) -> "ChatTemplate":
        added = [token for token in tokenizer.get_added_vocab() if token.strip()]
        return cls(tokenizer.chat_template, dict(tokenizer.special_tokens_map), added)

    def render(self, messages: list[Message], tools: Any = None, prompt: bool = False) -> str:
        if self._needs_parts or self.takes_images:
            messages = [_typed(turn) if self._needs_parts or "images" in turn else turn for turn in messages]
        return self._render(messages, tools, prompt)

    @cached_property
    def _needs_parts(self) -> bool:
        """Whether it writes a message's text only if that is in typed parts, as LLaVA's does."""

        def shows_answer(*messages: Message) -> bool:
            try:
                return STAND_IN in self._render(list(messages), None, False)
            except TemplateRefusal:
                return False

        return not shows_answer(QUESTION, ANSWER) and shows_answer(_typed(QUESTION), _typed(ANSWER))

    def _render(self, messages: list[Message], tools: Any, prompt: bool) -> str:
        source = self.source
        if isinstance(source, dict):
            source = source["tool_use" if tools and "tool_use" in source else "default"]
        try:
            return _renderer(source)(messages, tools=tools, add_generation_prompt=prompt, **self.variables)
        except Exception as error:
            raise TemplateRefusal(first_line(error)) from None

    def probe(self, *messages: Message) -> str:
        """Renders a question followed by these messages. The text is empty if the template refuses them."""
        tools = [probe_tool("tool")] if any("tool_calls" in message for message in messages) else None
        try:
            return self.render([QUESTION, *messages], tools)
        except TemplateRefusal:
            return ""

    def prompt(self, earlier: list[Message], tools: Any) -> str:
        """The generation prompt for a reply to these messages."""
        if self._has_generation_prompt:
            return self.render(earlier, tools, prompt=True)
        return self.heading(earlier, tools)

    def heading(self, earlier: list[Message], tools: Any) -> str:
        """All that is written before the text of a reply to these messages."""
        return self.render([*earlier, ANSWER], tools).partition(STAND_IN)[0]

    @cached_property
    def lead(self) -> str:
        """What a last reply has between its prompt and its text, such as an empty thought."""
        prompt, heading = self.prompt([QUESTION], None), self.heading([QUESTION], None)
        return heading[len(prompt) :] if heading.startswith(prompt) else ""

    @cached_property
    def _has_generation_prompt(self) -> bool:
        """False where the template ignores `add_generation_prompt` though replies have a heading."""
        prompt = self.render([QUESTION], prompt=True)
        return prompt != self.render([QUESTION]) or not self.heading([QUESTION], None)[len(prompt) :].strip()

    @cached_property
    def ending(self) -> tuple[str, str]:
        """What follows a last reply: its end marker, and then text that the model need not write."""
        try:
            text = self.render([QUESTION, ANSWER])
        except BadRow as fault:
            raise UserError(f"Even for a plain question and answer, {fault}.") from None
        if STAND_IN not in text:
            raise UserError("The chat template leaves out the assistant's reply; set `data.template`.")
        after = text.rpartition(STAND_IN)[2]
        # A token that also ends a thought would stop generation before the answer.
        thinking = self.probe(ANSWER | {"reasoning_content": THOUGHT}).partition(THOUGHT)[2]
        within = thinking.partition(STAND_IN)[0]
        tokens = [(t in within, after.find(t), -len(t)) for t in self.added_tokens if t in after]
        length = min(tokens)[1] - min(tokens)[2] if tokens else len(after.rstrip() or after)
        return after[:length], after[length:]

    @cached_property
    def stops(self) -> list[str]:
        """The tokens that end a reply and a tool call in training. Generation must stop at each."""
        return list(dict.fromkeys(filter(None, map(self._last_token, self._end_markers))))

    def finished(self, reply: str, calls: bool) -> str:
        """A last reply as the model should write it, ending in its stop token."""
        reply = reply.removesuffix(self.ending[1])
        if (stripped := reply.rstrip()).endswith(self._stops_and_eos):
            return stripped
        return reply + self._end_markers[calls]

    @cached_property
    def _stops_and_eos(self) -> tuple[str, ...]:
        return (*self.stops, self.variables["eos_token"])

    @cached_property
    def _end_markers(self) -> tuple[str, str]:
        """What ends a reply, and a call. If the template has none: the next turn's first token, or EOS."""
        marker, trailer = self.ending
        end_token = self._last_token(marker)
        reply = end_token or self._next_token(ANSWER, QUESTION) or self.variables["eos_token"]
        for arguments in ({"key": "value"}, '{"key": "value"}'):
            calls = [probe_call(FUNCTION, arguments, number) for number in range(2)]
            calling = {"role": "assistant", "content": "", "tool_calls": calls[:1]}
            if FUNCTION not in (text := self.probe(calling)):
                continue
            if not end_token:
                result = {"role": "tool", "content": RESULT, "tool_call_id": calls[0]["id"]}
                return reply, self._next_token(calling, result) or reply
            call = self._last_token(text.removesuffix(trailer).rstrip())
            # A token that ends each of several calls does not end the turn.
            both = self.probe(calling | {"tool_calls": calls}).partition(FUNCTION)[2]
            return reply, call if call and both.count(call) < 2 else reply
        return reply, reply

    def _next_token(self, reply: Message, following: Message) -> str:
        """The token that comes straight after a reply once another turn follows, with any space before it."""
        last = self.probe(reply).removesuffix(self.ending[1])[-len(STAND_IN) - len(self.ending[0]) :]
        after = self.probe(reply, following).partition(STAND_IN if reply is ANSWER else FUNCTION)
        rest = (after[1] + after[2]).partition(last)[2]
        token = max(filter(rest.lstrip().startswith, self.added_tokens), key=len, default="")
        return token and rest[: rest.index(token)] + token

    def _last_token(self, text: str) -> str:
        return max(filter(text.endswith, self.added_tokens), key=len, default="")
