"""A trained model, ready for conversations: its prompts are training's, and its tokens become replies."""

import gc
import json
from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tokenizers.decoders import DecodeStream

from lm_assets.data.images.media import Media
from lm_assets.data.limits import BadRow
from lm_assets.data.output.spec import OutputSpec
from lm_assets.data.records.inline_thoughts import without_thought
from lm_assets.data.records.record import Message, images_of
from lm_assets.inference.reply_form import Parts, before_any, held_back
from lm_assets.inference.sampling import Constraint, Request
from lm_assets.inference.shared_adapters import Adapter, CannotShare
from lm_assets.inference.strict_tools import ToolChoice, is_held
from lm_assets.models.vision.tower import Tower
from lm_assets.registry.loading import ImageSupport, image_support, load_trained
from lm_assets.serving.chat_format import ChatFormat, PromptSettings
from lm_assets.serving.reply_check import ReplyCheck
from lm_assets.serving.shared_bases import SharedBases
from lm_assets.serving.weights import Weights
from lm_assets.store.result import Result
from lm_assets.store.store import Store

_PIECE = 8192


class TooLong(BadRow):
    def __init__(self, count: str, context: int) -> None:
        super().__init__(f"has {count} tokens, and the model's context holds {context:,}", "shorten it")


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    tools: list[Any] | None
    opens_thought: bool
    cue: str
    """The start of the reply, which is given to the model."""
    media: tuple[Media, ...] = ()
    pictures: Mapping[str, bytes] = field(default_factory=dict)
    """The bytes of its images by their hashes, unless the model's `vision` has them."""
    output: OutputSpec | None = None
    constraint: Constraint | None = None
    check: ReplyCheck | None = None
    """`ChatModel.held` sets these three."""


class ChatModel:
    def __init__(
        self,
        store: Store,
        result: Result,
        batch_size: int,
        shared: SharedBases | None = None,
        keep_prefixes: bool = False,
        images: ImageSupport | None = None,
    ) -> None:
        """`batch_size` is the most answers that are written at once. With `shared`, it shares what it can.

        Without `images`, it sees only if it was trained on some.
        """
        setup, why_blind = images or image_support(store, result)
        self.fingerprint, self.output = result.fingerprint, OutputSpec.read(result.path)
        self.adapter: Adapter | None = None
        self.sharing = ""
        """With `shared`, says whose weights it uses."""
        if shared:
            self._share(shared, store, result, setup, batch_size, keep_prefixes)
        if not self.adapter:
            model, tokenizer = load_trained(store, result, False, bool(setup))
            self.format = ChatFormat(
                tokenizer, model.generation_config, PromptSettings.of(store, result), setup
            )
            self.weights = Weights(model, self.format, batch_size, keep_prefixes)
        self.generator, self.context = self.weights.generator, self.weights.context
        self.tokenizer, self.form = self.format.tokenizer, self.format.form
        self.constraints = self.format.constraints
        self.why_blind, self.vision = why_blind or self.weights.why_blind, self.generator.network.vision
        if self.vision and (processor := self.format.encoder.images):  # Adapters may differ in resolution.
            self.vision = replace(
                self.vision, tower=Tower(self.vision.model, processor, self.vision.tower.dtype)
            )

    def hold_images(self, pictures: Mapping[str, bytes], stored: Mapping[str, bytes]) -> None:
        """Gives it images, and their features, that prompts and segments may then name by their hashes."""
        if self.vision:
            self.generator.network.vision = self.vision = replace(
                self.vision, pictures=pictures, stored=stored
            )

    def require_sight(self) -> None:
        """Raises `BadRow` unless it can be shown images."""
        if not self.vision:
            raise BadRow(f"has an image, and the model cannot see ({self.why_blind})", "name another model")

    def _share(self, shared: SharedBases, store: Store, result: Result, *options: Any) -> None:
        base = result.manifest["inputs"]["base_weights"][:12]
        try:
            self.weights, self.format, self.adapter, first = shared.load(store, result, *options)
            self.sharing = (
                f"loads the base {base} for all its adapters" if first else f"shares the base {base}"
            )
        except CannotShare as reason:
            self.sharing = f"gets its own copy of the weights, since {reason}"
        if not self.adapter:
            gc.collect()  # Frees a base that was loaded in vain.

    def prompt(
        self,
        messages: list[Message],
        tools: list[Any] | None,
        cue: str = "",
        pictures: Mapping[str, bytes] = {},
    ) -> Prompt:
        if images_of(messages):
            self.require_sight()
        self._refuse_far_too_long(messages, tools)
        text, ids, media = self.format.encoder.prompt_with_media(messages, tools, self.form.unprompted, cue)
        if len(ids) >= self.context:
            raise TooLong(f"{len(ids):,}", self.context)
        return Prompt(ids, tools, self.form.thoughts.opened_by(text.removesuffix(cue)), cue, media, pictures)

    def held(self, prompt: Prompt, output: OutputSpec | None, choice: ToolChoice | None = None) -> Prompt:
        """Holds the prompt's reply to `output` and to strict tools. Raises `BadSchema` or `BadTool`."""
        tools = prompt.tools if self.form.calls else None
        if not is_held(output, tools):
            return prompt
        check = ReplyCheck(self.form, output, tools)
        constraint = self.constraints.of(output, prompt.opens_thought, tools, choice)
        return replace(prompt, output=output, constraint=constraint, check=check)

    def request(self, prompt: Prompt, sampling: Request) -> Request:
        """Completes a request with what belongs to this model and to the prompt."""
        stops, vision = frozenset(self.format.stops), self.vision
        if vision and prompt.pictures:
            vision = replace(vision, pictures=prompt.pictures)
        request = replace(sampling, constraint=prompt.constraint, adapter=self.adapter, stops=stops)
        return replace(request, media=prompt.media, vision=vision)

    def _refuse_far_too_long(self, messages: list[Message], tools: Any) -> None:
        """Counts in pieces, and stops at twice the context. Templates may leave out earlier reasoning."""
        last = max((at for at, message in enumerate(messages) if message["role"] == "user"), default=0)
        kept = [*map(without_thought, messages[:last]), *messages[last:]]
        values = [tools, *(value for message in kept for key, value in message.items() if key != "role")]
        text = "".join(
            value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            for value in values
            if value
        )
        count, most = 0, 2 * self.context
        for at in range(0, len(text) if len(text) > most else 0, _PIECE):
            (piece,) = self.tokenizer.encode_batch_fast([text[at : at + _PIECE]])  # It releases the GIL.
            if (count := count + len(piece)) > most:
                raise TooLong(f"more than {most:,}", self.context)


class Reply:
    """One answer as its tokens come. Stop strings end its content, and do not apply to reasoning or calls."""

    def __init__(self, model: ChatModel, prompt: Prompt, stops: Sequence[str] = ()) -> None:
        self._model, self._prompt, self._stops = model, prompt, stops
        self.tokens: list[int] = []
        self.stopped = False
        self._text = prompt.cue
        self._edges = [len(prompt.cue)]
        """Where each token starts in the text, and where the last one ends."""
        self._stream, self._undecoded = DecodeStream(), list[int]()

    def add(self, tokens: list[int], last: bool) -> Parts:
        """Takes the next tokens, and returns all of the reply that can no longer change."""
        self.tokens += tokens
        for token in tokens:
            self._text += "" if token in self._model.format.hidden_tokens else self._decode(token)
            self._edges.append(len(self._text))
        if last:  # The answer may end within a character.
            self._text += self._model.tokenizer.decode(self._undecoded, False)
        form, prompt = self._model.form, self._prompt
        parts = form.parts(self._text, prompt.opens_thought, prompt.tools, last, prompt.output)
        if (kept := before_any(parts.content, self._stops)) != parts.content:
            self.stopped = True
            return replace(parts, content=kept, calls=[])
        return parts if last else replace(parts, content=held_back(parts.content, self._stops))

    def content_tokens(self, parts: Parts) -> range:
        """The places of the tokens that spell the content of these parts, in whole or in part."""
        if not parts.content:
            return range(0)
        edges, start, end = self._edges, parts.content_start, parts.content_start + len(parts.content)
        first = min(bisect_left(edges, start), bisect_right(edges, start) - 1)
        return range(max(first, 0), min(bisect_left(edges, end), len(self.tokens)))

    def _decode(self, token: int) -> str:
        """The text that a token completes. A character may take several tokens."""
        self._undecoded.append(token)
        try:
            text = self._stream.step(self._model.tokenizer, token)
        except Exception:  # With byte fallback, a stray byte spoils the characters before it.
            text, self._stream = self._model.tokenizer.decode(self._undecoded, False), DecodeStream([token])
        if text:
            self._undecoded.clear()
        return text or ""
