"""`lm-assets chat`."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")

from transformers import TextStreamer

from lm_assets.assets.current_model import load_output
from lm_assets.data.limits import BadRow
from lm_assets.data.tokenizing.chat_template import ChatTemplate
from lm_assets.errors import UserError
from lm_assets.inference.generating import greedy_batch, stop_tokens
from lm_assets.models.context import context_length
from lm_assets.progress import printable
from lm_assets.store.shared import open_store


class _Printer(TextStreamer):
    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        print(printable(text), end="\n" if stream_end else "", flush=True)


def run(recipe: str, prompt: str | None, system: str | None, base: bool, max_tokens: int) -> None:
    for library in ("bitsandbytes", "kernels"):  # They warn that they may not fetch a kernel from the Hub.
        logging.getLogger(library).setLevel(logging.ERROR)
    store = open_store(Path.cwd())
    model, tokenizer = load_output(store, recipe)
    adapted = hasattr(model, "disable_adapter")
    untrained = load_output(store, recipe, untrained=True)[0] if base and not adapted else model
    messages = [{"role": "system", "content": system}] if system else []
    for asked in [prompt] if prompt is not None else _typed():
        messages.append({"role": "user", "content": asked})
        if base:
            print("Base: ", end="", flush=True)
            with model.disable_adapter() if adapted else nullcontext():
                _answer(untrained, tokenizer, messages, max_tokens)
            print("Trained: ", end="", flush=True)
        messages.append({"role": "assistant", "content": _answer(model, tokenizer, messages, max_tokens)})


def _typed() -> Iterator[str]:
    if sys.stdin.isatty():
        print("Type a message. Ctrl-D ends the chat.", file=sys.stderr)
    with suppress(EOFError):
        while True:
            if (line := input("> " if sys.stdin.isatty() else "")).strip():
                yield line


def _answer(model: Any, tokenizer: Any, messages: list[dict[str, str]], max_tokens: int) -> str:
    try:
        text = ChatTemplate.of(tokenizer).render(messages, prompt=True)
    except BadRow as fault:
        raise UserError(f"The conversation cannot go on: {str(fault).partition(';')[0]}.") from None
    ids = tokenizer.encode(text.encode(errors="replace").decode(), add_special_tokens=False)
    room = min(max(max_tokens, 1), (context_length(model.config.to_dict()) or sys.maxsize) - len(ids))
    if room < 1:
        raise UserError("The conversation has filled the model's context; start a new one.")
    printer = _Printer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    (written,) = greedy_batch(model, [ids], room, stop_tokens(model, tokenizer, True), printer)
    return tokenizer.decode(written, skip_special_tokens=True)
