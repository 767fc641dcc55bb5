"""A trained model, ready for conversations: its prompts are training's, and its tokens become replies."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from tokenizers.decoders import DecodeStream

from lm_assets.assets.data.packed_shards import spelling_policy
from lm_assets.assets.data.training_set import first_shard
from lm_assets.data.limits import BadRow
from lm_assets.data.output.spec import OutputSpec
from lm_assets.data.records.inline_thoughts import without_thought
from lm_assets.data.records.record import Message
from lm_assets.data.tokenizing.record_encoder import RecordEncoder
from lm_assets.data.tokenizing.template_defaults import with_real_date
from lm_assets.inference.constraints import Constraints
from lm_assets.inference.generating import stop_tokens
from lm_assets.inference.generator import Generator
from lm_assets.inference.reply_form import Parts, ReplyForm, before_any, held_back
from lm_assets.models.families.context import context_length
from lm_assets.models.quantized_experts import QuantizedExperts
from lm_assets.registry.loading import load_trained
from lm_assets.store.result import Result
from lm_assets.store.store import Store

_UNSTATED_CONTEXT = 32_768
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


class ChatModel:
    def __init__(self, store: Store, result: Result, batch_size: int) -> None:
        """`batch_size` is the most answers that are written at once."""
        self.fingerprint = result.fingerprint
        model, tokenizer = load_trained(store, result)
        tokenizer.chat_template = with_real_date(tokenizer.chat_template)
        if batch_size > 1 and model.device.type == "cpu":
            _to_fp32(model)
        settings = (first_shard(store, result.manifest) or result.manifest)["settings"]
        self._encoder = RecordEncoder.for_prompts(
            tokenizer,
            settings.get("model.add_tokens", ()),
            spelling_policy(settings),
            settings.get("data.allow_dropping", ()),
        )
        self.tokenizer = self._encoder.encoder.reference
        self.form = ReplyForm(self._encoder.conversations.template)
        stray, meant = self.form.stray_tokens(tokenizer), self._encoder.special.meant
        self.hidden_tokens = {token for token, text in stray.items() if text not in meant}
        self.vocabulary: int = model.get_output_embeddings().weight.shape[0]
        self.context = context_length(model.config.to_dict()) or _UNSTATED_CONTEXT
        stops = stop_tokens(model, tokenizer, conversations=True)
        self.output, self.constraints = OutputSpec.read(result.path), Constraints(tokenizer, self.form, stops)
        self.generator = Generator.of(model, stops, self.context)
        self.generator.batch_size = batch_size
        self.generator.answer([])  # It probes the model now, and not during the first request.

    def prompt(self, messages: list[Message], tools: list[Any] | None, cue: str = "") -> Prompt:
        self._refuse_far_too_long(messages, tools)
        text, ids = self._encoder.prompt(messages, tools, self.form.unprompted, prefill=cue)
        if len(ids) >= self.context:
            raise TooLong(f"{len(ids):,}", self.context)
        return Prompt(ids, tools, self.form.thoughts.opened_by(text.removesuffix(cue)), cue)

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


def _to_fp32(model: Any) -> None:
    """Converts the model. In bf16, a batch's shape changes rounding enough to change an answer."""
    for experts in [module for module in model.modules() if isinstance(module, QuantizedExperts)]:
        for name, stack in experts.quantized.items():  # Converting a placeholder would give it real memory.
            stack.dtype = torch.float32
            setattr(experts, name, stack.placeholder())
    torch.nn.Module.float(model)  # transformers' refuses 4-bit models, whose weights this leaves alone.
    for module in model.modules():
        if hasattr(module, "compute_dtype"):
            module.compute_dtype = torch.float32


class Reply:
    """One answer as its tokens come. Stop strings end its content, and do not apply to reasoning or calls."""

    def __init__(self, model: ChatModel, prompt: Prompt, stops: Sequence[str] = ()) -> None:
        self._model, self._prompt, self._stops = model, prompt, stops
        self.tokens: list[int] = []
        self.stopped = False
        self._text = prompt.cue
        self._stream, self._undecoded = DecodeStream(), list[int]()

    def add(self, tokens: list[int], last: bool) -> Parts:
        """Takes the next tokens, and returns all of the reply that can no longer change."""
        self.tokens += tokens
        self._text += "".join(self._decode(t) for t in tokens if t not in self._model.hidden_tokens)
        if last:  # The answer may end within a character.
            self._text += self._model.tokenizer.decode(self._undecoded, False)
        form, prompt = self._model.form, self._prompt
        parts = form.parts(self._text, prompt.opens_thought, prompt.tools, last)
        if (kept := before_any(parts.content, self._stops)) != parts.content:
            self.stopped = True
            return Parts(parts.reasoning, kept)
        return parts if last else replace(parts, content=held_back(parts.content, self._stops))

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
