"""A recipe's tokenizer: where it comes from, what the recipe does to it, and what identifies it."""

import sys
import threading
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from importlib.metadata import version
from typing import Any

from lm_assets.data.parallel import without_torch
from lm_assets.data.tokenizing.borrowing import template_of_model
from lm_assets.data.tokenizing.tokenizer import TEMPLATES, TokenizerSetup, load_tokenizer, template_source
from lm_assets.engine.resolve.model_files import ModelFiles
from lm_assets.errors import UserError
from lm_assets.recipe.schema import Data
from lm_assets.store.hashing import hash_value

# transformers' lazy imports are not safe to start from two threads.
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
    _pickled: bytes | UserError = field(default=b"", init=False)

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

    def pickled(self, data: Data) -> bytes:
        with _LOADING:
            if not self._pickled:
                try:
                    self._pickled = self._pickle(data)
                except UserError as error:  # Each file asks, and would wait to be told the same.
                    self._pickled = error
        if isinstance(self._pickled, UserError):
            raise UserError(str(self._pickled))
        return self._pickled

    def _pickle(self, data: Data) -> bytes:
        from lm_assets.data.tokenizing.shard_writer import pickled_tokenizer

        request = (self.files.folder(), self.full_setup, data)
        # A model's own code may need torch, and once torch is loaded there is nothing to save.
        if self.setup.trust_remote_code or "torch" in sys.modules:
            return pickled_tokenizer(*request)
        return without_torch(pickled_tokenizer, *request)


@cache
def _library_versions() -> list[str]:
    return [version(name) for name in ("transformers", "tokenizers", "fastokens", "jinja2")]
