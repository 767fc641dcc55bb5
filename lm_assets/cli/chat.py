"""`lm-assets chat`."""

# ruff: noqa: E402

import sys
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from typing import Any

from lm_assets.cli.terminal import quieten_libraries

quieten_libraries()

import torch
from transformers import TextStreamer

from lm_assets.data.limits import BadRow
from lm_assets.data.tokenizing.chat_template import ChatTemplate
from lm_assets.errors import UserError
from lm_assets.inference.generating import stop_tokens
from lm_assets.inference.generator import Generator
from lm_assets.inference.sampling import Answer, Request
from lm_assets.models.families.context import context_length
from lm_assets.progress import printable
from lm_assets.registry.loading import load_trained
from lm_assets.registry.opening import open_project
from lm_assets.registry.references import find_model


class _Printer(TextStreamer):
    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        print(printable(text), end="\n" if stream_end else "", flush=True)

    def watch(self, answer: Answer) -> None:
        if answer.stop is None:
            self.put(torch.tensor(answer.tokens[-1:]))
        if answer.done:
            self.end()


def run(recipe: str, prompt: str | None, system: str | None, base: bool, max_tokens: int) -> None:
    store = open_project()
    model, tokenizer = load_trained(store, result := find_model(store, recipe))
    adapted = hasattr(model, "disable_adapter")
    trained = untrained = _generator(model, tokenizer)
    if base and not adapted:
        untrained = _generator(load_trained(store, result, untrained=True)[0], tokenizer)
    messages = [{"role": "system", "content": system}] if system else []
    for asked in [prompt] if prompt is not None else _typed():
        messages.append({"role": "user", "content": asked})
        if base:
            print("Base: ", end="", flush=True)
            with model.disable_adapter() if adapted else nullcontext():
                _answer(untrained, tokenizer, messages, max_tokens)
            print("Trained: ", end="", flush=True)
        messages.append({"role": "assistant", "content": _answer(trained, tokenizer, messages, max_tokens)})


def _typed() -> Iterator[str]:
    if sys.stdin.isatty():
        print("Type a message. Ctrl-D ends the chat.", file=sys.stderr)
    with suppress(EOFError):
        while True:
            if (line := input("> " if sys.stdin.isatty() else "")).strip():
                yield line


def _generator(model: Any, tokenizer: Any) -> Generator:
    context = context_length(model.config.to_dict()) or sys.maxsize
    return Generator.of(model, stop_tokens(model, tokenizer, conversations=True), context)


def _answer(generator: Generator, tokenizer: Any, messages: list[dict[str, str]], max_tokens: int) -> str:
    try:
        text = ChatTemplate.of(tokenizer).render(messages, prompt=True)
    except BadRow as fault:
        raise UserError(f"The conversation cannot go on: {fault.cause}.") from None
    ids = tokenizer.encode(text.encode(errors="replace").decode(), add_special_tokens=False)
    max_new_tokens = min(max(max_tokens, 1), generator.network.max_length - len(ids))
    if max_new_tokens < 1:
        raise UserError("The conversation has filled the model's context; start a new one.")
    (written,) = generator.answer(
        [Request(ids, max_new_tokens)], _Printer(tokenizer, skip_special_tokens=True).watch
    )
    return tokenizer.decode(written.tokens, skip_special_tokens=True)
