"""`lm-assets chat`."""

# ruff: noqa: E402

import sys
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import Any

from lm_assets.cli.terminal import quieten_libraries

quieten_libraries()

from lm_assets.data.limits import BadRow
from lm_assets.data.output.spec import OutputSpec
from lm_assets.data.records.record import Message
from lm_assets.data.tokenizing.prompt_encoder import PromptEncoder
from lm_assets.errors import UserError
from lm_assets.inference.constraints import Constraints
from lm_assets.inference.generating import stop_tokens
from lm_assets.inference.generator import Generator
from lm_assets.inference.reply_form import Parts
from lm_assets.inference.reply_reader import ReplyReader
from lm_assets.inference.sampling import Request
from lm_assets.models.families.context import context_length
from lm_assets.models.frozen_vision import frozen_vision
from lm_assets.models.vision.recent import RecentFeatures
from lm_assets.progress import printable
from lm_assets.registry.loading import ImageSupport, image_support, load_trained
from lm_assets.registry.opening import open_project
from lm_assets.registry.references import find_model
from lm_assets.serving.chat_format import PromptSettings
from lm_assets.serving.given_images import NO_IMAGES, GivenImages


class _Speaker:
    """Has a model answer, and prints its reply as it comes: reasoning to stderr, and content to stdout."""

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        encoder: PromptEncoder,
        max_tokens: int,
        output: OutputSpec | None,
        pictures: dict[str, bytes],
    ) -> None:
        context = context_length(model.config.to_dict()) or sys.maxsize
        stops = stop_tokens(model, tokenizer, conversations=True)
        self.generator, self.output = Generator.of(model, stops, context), output
        self.encoder, self.reader, self.max_tokens = encoder, ReplyReader(tokenizer), max(max_tokens, 1)
        self.constraints, self._shown = Constraints(tokenizer, self.reader.form, stops), Parts()
        network, processor = self.generator.network, encoder.images
        self.vision = frozen_vision(network, processor, tokenizer, pictures, {}) if processor else None

    def answer(self, messages: list[Message]) -> Message:
        try:
            _, ids, media = self.encoder.prompt_with_media(messages, None, self.reader.form.unprompted)
        except BadRow as fault:
            raise UserError(f"The conversation cannot go on: {fault.cause}.") from None
        if (room := self.generator.network.max_length - len(ids)) < 1:
            raise UserError("The conversation has filled the model's context; start a new one.")
        opened, self._shown = self.reader.opens_thought(ids), Parts()
        held = self.constraints.of(self.output, opened)
        (written,) = self.generator.answer(
            [Request(ids, min(self.max_tokens, room), constraint=held, media=media, vision=self.vision)],
            lambda answer: self._show(self.reader.so_far(answer.tokens, opened, self.output)),
        )
        self._show(reply := self.reader.read(written.tokens, opened, None, written.stop is None, self.output))
        print(flush=True)
        if reply.cut_off and sys.stderr.isatty():
            advice = "raise --max-tokens" if self.max_tokens < room else "the model's context is full"
            print(f"The reply was cut off; {advice}.", file=sys.stderr)
        return {"role": "assistant", "content": reply.content}

    def _show(self, now: Parts) -> None:
        reasoning, content = now.since(self._shown)
        ends_thought = now.reasoning and content and content == now.content
        print(printable(reasoning), end="\n\n" if ends_thought else "", file=sys.stderr, flush=True)
        print(printable(content), end="", flush=True)
        self._shown = now


def run(
    recipe: str, prompt: str | None, system: str | None, image: list[Path], base: bool, max_tokens: int
) -> None:
    store, given = open_project(), GivenImages.read(image)
    result = find_model(store, recipe)
    setup, why_blind = image_support(store, result, lambda: True) if image else ImageSupport()
    if why_blind:
        raise UserError(f"--image: the model cannot see ({why_blind}); name another.")
    model, tokenizer = load_trained(store, result, with_towers=bool(setup))
    adapted = hasattr(model, "disable_adapter")
    encoder = PromptEncoder.for_prompts(tokenizer, *PromptSettings.of(store, result), setup)
    shared = tokenizer, encoder, max_tokens, OutputSpec.read(result.path), given.pictures
    trained = untrained = _Speaker(model, *shared)
    if base and not adapted:
        untrained = _Speaker(load_trained(store, result, untrained=True, with_towers=bool(setup))[0], *shared)
    elif base and trained.vision:  # It keeps its own features, since the adapter may change the tower's.
        untrained = copy(trained)
        untrained.vision = replace(trained.vision, recent=RecentFeatures())
    messages = [{"role": "system", "content": _encodable(system)}] if system else []
    for asked in [prompt] if prompt is not None else _typed():
        messages.append(given.question(_encodable(asked)))
        given = NO_IMAGES
        if base:
            print("Base: ", end="", flush=True)
            with model.disable_adapter() if adapted else nullcontext():
                untrained.answer(messages)
            print("Trained: ", end="", flush=True)
        messages.append(trained.answer(messages))


def _encodable(typed: str) -> str:
    return typed.encode(errors="replace").decode()


def _typed() -> Iterator[str]:
    if sys.stdin.isatty():
        print("Type a message. Ctrl-D ends the chat.", file=sys.stderr)
    with suppress(EOFError):
        while True:
            if (line := input("> " if sys.stdin.isatty() else "")).strip():
                yield line
