"""Renders a conversation with any chat template, and finds the assistant's turns in the text.

The template needs no generation markers: a turn lies between the prompt that generation would
start from and the end of its own end marker.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from lm_assets.data.limits import BadRow
from lm_assets.data.records.record import Message
from lm_assets.errors import UserError, first_line

Span = tuple[int, int]

_STAND_IN = "Zq7standin7qZ"


@dataclass
class ChatTemplate:
    source: str | dict[str, str]
    """Some tokenizers keep a second template for conversations with tools."""
    variables: dict[str, Any]
    added_tokens: list[str]

    @classmethod
    def of(cls, tokenizer: Any) -> "ChatTemplate":
        added = [token for token in tokenizer.get_added_vocab() if token.strip()]
        return cls(tokenizer.chat_template, dict(tokenizer.special_tokens_map), added)

    def render(self, messages: list[Message], tools: Any = None, prompt: bool = False) -> str:
        from transformers.utils.chat_template_utils import render_jinja_template

        source = self.source
        if isinstance(source, dict):
            source = source["tool_use" if tools and "tool_use" in source else "default"]
        try:
            return render_jinja_template(
                [messages], tools=tools, chat_template=source, add_generation_prompt=prompt, **self.variables
            )[0][0]
        except Exception as error:
            raise BadRow(
                f"the chat template refuses it ({first_line(error)}); mend the row, or set `data.template`"
            ) from None

    @cached_property
    def ending(self) -> tuple[str, str]:
        """What follows a last reply: its end marker, and then text that the model need not write."""
        try:
            text = self.render(
                [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": _STAND_IN}]
            )
        except BadRow as fault:
            raise UserError(f"Even for a plain question and answer, {fault}.") from None
        if _STAND_IN not in text:
            raise UserError("The chat template leaves out the assistant's reply; set `data.template`.")
        after = text.rpartition(_STAND_IN)[2]
        tokens = [(after.find(token), -len(token)) for token in self.added_tokens if token in after]
        length = min(tokens)[0] - min(tokens)[1] if tokens else len(after.rstrip() or after)
        return after[:length], after[length:]

    def with_targets(self, messages: list[Message], tools: Any, train_on: str) -> tuple[str, list[Span]]:
        """The text that `apply_chat_template` gives, and the spans of it to train on."""
        messages, text = self._render_calls(messages, tools)
        if train_on == "all":
            return text, [(0, len(text))]
        replies = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
        replies = replies[-1:] if train_on == "last_turn" else replies
        return text, [self._span(text, messages, tools, i) for i in replies if messages[i].get("weight", 1)]

    def _render_calls(self, messages: list[Message], tools: Any) -> tuple[list[Message], str]:
        functions = list(_functions(messages))
        written = [f["arguments"] for f in functions if isinstance(f.get("arguments"), str)]
        try:
            text = self.render(messages, tools)
            encoded_twice = any('"' in a and json.dumps(a, ensure_ascii=False) in text for a in written)
        except BadRow:
            if not written:
                raise
            encoded_twice = True
        if encoded_twice:
            # OpenAI's files hold arguments as JSON text, and this template expects them as objects.
            messages = json.loads(json.dumps(messages))
            for function in _functions(messages):
                if isinstance(function.get("arguments"), str):
                    try:
                        function["arguments"] = json.loads(function["arguments"] or "{}")
                    except ValueError:
                        raise BadRow(
                            f"the arguments of `{function['name']}` are not JSON; mend them"
                        ) from None
            text = self.render(messages, tools)
        if functions:
            without = [{key: value for key, value in m.items() if key != "tool_calls"} for m in messages]
            if self.render(without, tools) == text:
                raise BadRow(
                    "the chat template leaves out its tool calls; "
                    "set `data.template` to `chatml` or `default`"
                )
        return messages, text

    def _span(self, text: str, messages: list[Message], tools: Any, index: int) -> Span:
        marker, trailer = self.ending
        prompt = self.render(messages[:index], tools, prompt=True) if index else None
        if prompt is not None and not (text.startswith(prompt) and self._prompts):
            prompt = None
        if prompt is not None:
            whole = text if index == len(messages) - 1 else self.render(messages[: index + 1], tools)
            whole = whole.removesuffix(trailer)
            if text.startswith(whole) and len(whole) > len(prompt):
                return len(prompt), len(whole)

        # The template rewrites earlier turns, so find this one by what changes when it is replaced.
        replaced = [*messages[:index], {"role": "assistant", "content": _STAND_IN}, *messages[index + 1 :]]
        before, found, after = self.render(replaced, tools).partition(_STAND_IN)
        start, after = before if prompt is None else prompt, after.removeprefix(marker)
        if not (found and text.startswith(start) and text.endswith(after)):
            raise BadRow(
                f"the reply in message {index + 1} cannot be found in what the chat template makes of it; "
                "set `data.train_on: last_turn`, or another `data.template`"
            )
        return len(start), len(text) - len(after)

    @cached_property
    def _prompts(self) -> bool:
        """False where the template ignores `add_generation_prompt` though replies have a heading."""
        question = [{"role": "user", "content": "Hi"}]
        prompt = self.render(question, prompt=True)
        reply = self.render([*question, {"role": "assistant", "content": _STAND_IN}]).partition(_STAND_IN)[0]
        return prompt != self.render(question) or not reply.removeprefix(prompt).strip()


def _functions(messages: list[Message]) -> Iterator[dict[str, Any]]:
    return (call["function"] for message in messages for call in message.get("tool_calls", ()))
