"""The bases and tokenizers that a server's adapters share. Each is freed with the last model that uses it."""

from typing import NamedTuple
from weakref import WeakValueDictionary

from transformers import GenerationConfig

from lm_assets.data.images.processor import ImageSetup
from lm_assets.inference.shared_adapters import Adapter, CannotShare, SharedAdapters
from lm_assets.models.export.one_rank import beyond_plain_lora
from lm_assets.models.families.file_patterns import small_files
from lm_assets.recipe.fingerprinting import stored_setting
from lm_assets.registry.loading import load_tokenizer, load_trained
from lm_assets.serving.chat_format import ChatFormat, PromptSettings
from lm_assets.serving.weights import Weights
from lm_assets.store.hashing import hash_value
from lm_assets.store.result import Result
from lm_assets.store.store import Store

_NUMBER_FORMAT = ("model.quantize", "model.quantize_experts", "train.precision")


class SharedModel(NamedTuple):
    weights: Weights
    format: ChatFormat
    adapter: Adapter
    is_first: bool
    """Its base was loaded for it."""


class SharedBases:
    def __init__(self) -> None:
        self._weights = WeakValueDictionary[str, Weights]()
        self._formats = WeakValueDictionary[str, ChatFormat]()

    def load(
        self, store: Store, result: Result, images: ImageSetup | None, batch_size: int, keep_prefixes: bool
    ) -> SharedModel:
        """Raises `CannotShare`. It is not thread-safe; `Following` loads one model at a time."""
        settings = PromptSettings.of(store, result)
        if reason := "it has added tokens" if settings.added_tokens else beyond_plain_lora(result.path):
            raise CannotShare(reason)
        manifest = result.manifest
        numbers = [stored_setting(manifest["settings"], key) for key in _NUMBER_FORMAT]
        base = hash_value([manifest["inputs"]["base_weights"], numbers, bool(images)])
        files = {name: manifest["files"].get(name) for name in small_files(result.path)}
        tokens = hash_value([files, settings, images and images.key])
        if not (chat_format := self._formats.get(tokens)):
            generation = GenerationConfig.from_pretrained(result.path)
            self._formats[tokens] = chat_format = ChatFormat(
                load_tokenizer(store, result), generation, settings, images
            )
        if not (weights := (known := self._weights.get(base))):
            model = load_trained(store, result, untrained=True, with_towers=bool(images))[0].requires_grad_(
                False
            )
            weights = Weights(model, chat_format, batch_size, keep_prefixes)
        generator = weights.generator
        generator.adapters = generator.adapters or SharedAdapters(generator.network)
        adapter = generator.adapters.load(result.fingerprint, result.path)
        self._weights[base] = weights
        return SharedModel(weights, chat_format, adapter, not known)
