"""How a model's conversations become tokens and back. Served models with equal tokenizers share one."""

from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from lm_assets.assets.data.packed_shards import spelling_policy
from lm_assets.assets.data.training_set import first_shard
from lm_assets.data.images.processor import ImageSetup
from lm_assets.data.output.json_schema import BadSchema
from lm_assets.data.tokenizing.prompt_encoder import PromptEncoder
from lm_assets.data.tokenizing.template_defaults import with_real_date
from lm_assets.inference.constraints import Constraints
from lm_assets.inference.generating import configured_stops
from lm_assets.inference.reply_form import ReplyForm
from lm_assets.store.result import Result
from lm_assets.store.store import Store


class PromptSettings(NamedTuple):
    """The keys that a model was trained with and that its prompts depend on."""

    added_tokens: tuple[str, ...]
    special_tokens: Any
    allow_dropping: tuple[str, ...]

    @classmethod
    def of(cls, store: Store, result: Result) -> "PromptSettings":
        settings = (first_shard(store, result.manifest) or result.manifest)["settings"]
        added, dropping = (
            tuple(settings.get(key, ())) for key in ("model.add_tokens", "data.allow_dropping")
        )
        return cls(added, spelling_policy(settings), dropping)


class ChatFormat:
    def __init__(
        self, tokenizer: Any, generation_config: Any, settings: PromptSettings, images: ImageSetup | None
    ) -> None:
        tokenizer.chat_template = with_real_date(tokenizer.chat_template)
        self.encoder = PromptEncoder.for_prompts(tokenizer, *settings, images)
        self.transformers_tokenizer = tokenizer
        self.tokenizer = self.encoder.tokenizer
        self.form = ReplyForm(self.encoder.conversations.template)
        stray, meant = self.form.stray_tokens(tokenizer), self.encoder.special.meant
        self.hidden_tokens = {token for token, text in stray.items() if text not in meant}
        self.stops = configured_stops(generation_config, tokenizer, conversations=True)
        self.constraints = Constraints(tokenizer, self.form, self.stops)

    def token_bytes(self, token: int) -> bytes:
        """They may be part of a character. A model can have more tokens than its tokenizer."""
        if self.tokenizer.id_to_token(token) is None:
            return b""
        if self._byte_vocabulary:
            return self._byte_vocabulary.decode_bytes([token])
        return self.tokenizer.decode([token], False).encode()

    @cached_property
    def _byte_vocabulary(self) -> Any:
        """None for a tokenizer that llguidance cannot read, since it has no tokens for single bytes."""
        with suppress(BadSchema):
            return self.constraints.vocabulary.compiled
        return None
