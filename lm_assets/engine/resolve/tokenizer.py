"""A recipe's tokenizer: where it comes from, what the recipe does to it, and what identifies it."""

import sys
import threading
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from importlib.metadata import version
from typing import Any

from lm_assets.data.images.processor import ImageSetup
from lm_assets.data.parallel import without_torch
from lm_assets.data.tokenizing.borrowing import template_of_model
from lm_assets.data.tokenizing.tokenizer import TEMPLATES, TokenizerSetup, load_tokenizer, template_source
from lm_assets.engine.resolve.model_files import ModelFiles
from lm_assets.errors import UserError
from lm_assets.importing import IMPORT_LOCK
from lm_assets.recipe.schema import Data
from lm_assets.store.hashing import hash_value

# Each file's thread asks for the tokenizer, and only the first is to load it.
_LOADING = threading.Lock()
# What stands for each built-in template in a fingerprint. Changing one would retrain the models after it.
_TEMPLATE_IDS = {
    "default": "b2ede0777730d7f133ac46d9b5660d47",
    "plain": "2bb79ef16631621e82a648fa7fa447fa",
    "chatml": "72dc6a81aa49f101d6a79824b3d181bf",
    "alpaca": "a5a6f290ab5fbfbe07cd3d91a8e82cb2",
    "metamath": "aa998d5bb440d1401e297d4d3f8b9b32",
}


@dataclass
class RecipeTokenizer:
    files: ModelFiles
    setup: TokenizerSetup
    """It lacks the template of `template_model`, which `full_setup` adds."""
    template_model: ModelFiles | None = None
    """The model that `data.template` names."""
    _pickled: dict[bool, bytes | UserError] = field(default_factory=dict, init=False)
    """By whether it takes images."""

    @property
    def settings(self) -> dict[str, Any]:
        return {"model.add_tokens": self.setup.add_tokens, "data.bos": self.setup.bos}

    @property
    def inputs(self) -> dict[str, str]:
        """Identifies the tokenizer and template. A built-in one counts by name, so a fix retrains nothing."""
        name = self.setup.built_in
        template = _TEMPLATE_IDS.get(name, name) if name else hash_value([self.setup.template, False])
        if self.template_model:
            template = self.template_model.tokenizer_hash
        if any(defaults := [self.setup.variables, self.setup.system, self.setup.date]):
            template = hash_value([template, *defaults])
        if self.setup.for_images:
            template = hash_value([template, "for images"])
        return {"tokenizer": self.files.tokenizer_hash, "template": template}

    @cached_property
    def code(self) -> dict[str, str]:
        """All else that decides the tokens, for the stages that make them."""
        ours = self.setup.template if self.setup.built_in else template_source(TEMPLATES, "default")
        libraries = {"libraries": hash_value([_library_versions(), ours])}
        return libraries | ({"tokenizer_code": code_hash} if (code_hash := self.files.code_hash) else {})

    @cached_property
    def full_setup(self) -> TokenizerSetup:
        if not self.template_model:
            return self.setup
        template, markers = template_of_model(self.template_model.folder(), self.template_model.name)
        return replace(self.setup, template=template, markers=markers)

    def load(self) -> Any:
        return load_tokenizer(self.files.folder(), self.full_setup)

    def pickled(self, data: Data, images: ImageSetup | None = None) -> bytes:
        with _LOADING:
            if bool(images) not in self._pickled:
                try:
                    self._pickled[bool(images)] = self._pickle(data, images)
                except UserError as error:  # Each file asks, and would wait to be told the same.
                    self._pickled[bool(images)] = error
        if isinstance(pickled := self._pickled[bool(images)], UserError):
            raise UserError(str(pickled))
        return pickled

    def _pickle(self, data: Data, images: ImageSetup | None) -> bytes:
        with IMPORT_LOCK:
            from lm_assets.data.tokenizing.shard_writer import pickled_tokenizer

        request = (self.files.folder(), self.full_setup, data, images)
        # A model's own code or processor may need torch, and once torch is loaded there is nothing to save.
        if self.setup.trust_remote_code or images or "torch" in sys.modules:
            return pickled_tokenizer(*request)
        return without_torch(pickled_tokenizer, *request)


@cache
def _library_versions() -> list[str]:
    return [version(name) for name in ("transformers", "tokenizers", "fastokens", "jinja2")]
