"""`lm-assets chat`."""

# ruff: noqa: E402

import sys
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from typing import Any

from lm_assets.cli.terminal import quieten_libraries

quieten_libraries()

from lm_assets.assets.data.packed_shards import spelling_policy
from lm_assets.assets.data.training_set import first_shard
from lm_assets.data.limits import BadRow
from lm_assets.data.output.spec import OutputSpec
from lm_assets.data.records.record import Message
from lm_assets.data.tokenizing.record_encoder import RecordEncoder
from lm_assets.errors import UserError
from lm_assets.inference.constraints import Constraints
from lm_assets.inference.generating import stop_tokens
from lm_assets.inference.generator import Generator
from lm_assets.inference.reply_form import Parts
from lm_assets.inference.reply_reader import ReplyReader
from lm_assets.inference.sampling import Request
from lm_assets.models.families.context import context_length
from lm_assets.progress import printable
from lm_assets.registry.loading import load_trained
from lm_assets.registry.opening import open_project
from lm_assets.registry.references import find_model


class _Speaker:
    """Has a model answer, and prints its reply as it comes: reasoning to stderr, and content to stdout."""

    def __init__(
        self, model: Any, tokenizer: Any, encoder: RecordEncoder, max_tokens: int, output: OutputSpec | None
    ) -> None:
        context = context_length(model.config.to_dict()) or sys.maxsize
        stops = stop_tokens(model, tokenizer, conversations=True)
        self.generator, self.output = Generator.of(model, stops, context), output
        self.encoder, self.reader, self.max_tokens = encoder, ReplyReader(tokenizer), max(max_tokens, 1)
        self.constraints, self._shown = Constraints(tokenizer, self.reader.form, stops), Parts()

    def answer(self, messages: list[Message]) -> Message:
        try:
            ids = self.encoder.prompt(messages, None, self.reader.form.unprompted)[1]
        except BadRow as fault:
            raise UserError(f"The conversation cannot go on: {fault.cause}.") from None
        if (room := self.generator.network.max_length - len(ids)) < 1:
            raise UserError("The conversation has filled the model's context; start a new one.")
        opened, self._shown = self.reader.opens_thought(ids), Parts()
        (written,) = self.generator.answer(
            [Request(ids, min(self.max_tokens, room), constraint=self.constraints.of(self.output, opened))],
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


def run(recipe: str, prompt: str | None, system: str | None, base: bool, max_tokens: int) -> None:
    store = open_project()
    model, tokenizer = load_trained(store, result := find_model(store, recipe))
    adapted = hasattr(model, "disable_adapter")
    settings = (first_shard(store, result.manifest) or result.manifest)["settings"]
    added, dropping = (settings.get(key, ()) for key in ("model.add_tokens", "data.allow_dropping"))
    encoder = RecordEncoder.for_prompts(tokenizer, added, spelling_policy(settings), dropping)
    shared = tokenizer, encoder, max_tokens, OutputSpec.read(result.path)
    trained = untrained = _Speaker(model, *shared)
    if base and not adapted:
        untrained = _Speaker(load_trained(store, result, untrained=True)[0], *shared)
    messages = [{"role": "system", "content": _encodable(system)}] if system else []
    for asked in [prompt] if prompt is not None else _typed():
        messages.append({"role": "user", "content": _encodable(asked)})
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
