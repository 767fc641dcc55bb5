"""Turns the tokens that a model wrote into a parsed reply."""

from dataclasses import replace
from typing import Any

from lm_assets.data.output.spec import OutputSpec
from lm_assets.data.tokenizing.chat_template import ChatTemplate
from lm_assets.inference.reply_form import Parts, ReplyForm

_PROMPT_TAIL = 64
"""Tokens enough to hold the marker that opens a thought."""


class ReplyReader:
    def __init__(self, tokenizer: Any) -> None:
        self.form = ReplyForm(ChatTemplate.of(tokenizer))
        self._backend, self._framing = tokenizer.backend_tokenizer, self.form.stray_tokens(tokenizer)

    def opens_thought(self, prompt: list[int]) -> bool:
        return self.form.thoughts.opened_by(self._backend.decode(prompt[-_PROMPT_TAIL:], False))

    def read(
        self,
        tokens: list[int],
        opened: bool,
        tools: list[Any] | None,
        cut_off: bool,
        output: OutputSpec | None = None,
    ) -> Parts:
        """A finished reply, from its tokens without the one that stopped it.

        `opened` says that the prompt has opened a thought. Calls are read only where there are `tools`.
        `output` is what the reply was held to.
        """
        return replace(self.form.parts(self._text(tokens), opened, tools, True, output), cut_off=cut_off)

    def so_far(self, tokens: list[int], opened: bool, output: OutputSpec | None = None) -> Parts:
        """What is certain of a reply that is still being written. A character may take several tokens."""
        return self.form.parts(self._text(tokens).rstrip("\ufffd"), opened, None, False, output)

    def _text(self, tokens: list[int]) -> str:
        text = self._backend.decode([token for token in tokens if token not in self._framing], False)
        return text.removeprefix(self.form.unprompted)
