"""A recipe's tokenizer: where it comes from, what the recipe does to it, and what identifies it."""

import sys
import threading
from dataclasses import dataclass, field
from typing import Any

from lm_assets.data.parallel import without_torch
from lm_assets.data.tokenizer import TokenizerSetup, load_tokenizer
from lm_assets.errors import UserError
from lm_assets.recipe.schema import Data
from lm_assets.stages.model_files import ModelFiles
from lm_assets.store.hashing import hash_value

# transformers' lazy imports are not safe to start from two threads.
_LOADING = threading.Lock()


@dataclass
class Tokenizing:
    files: ModelFiles
    setup: TokenizerSetup
    _packer: bytes | UserError = field(default=b"", init=False)

    @property
    def settings(self) -> dict[str, Any]:
        return {"model.add_tokens": self.setup.add_tokens, "data.bos": self.setup.bos}

    @property
    def inputs(self) -> dict[str, str]:
        template = hash_value([self.setup.template, self.setup.built_in])
        return {"tokenizer": self.files.tokenizer_hash, "template": template}

    def load(self) -> Any:
        return load_tokenizer(self.files.folder(), self.setup)

    def packer(self, data: Data) -> bytes:
        with _LOADING:
            if not self._packer:
                try:
                    self._packer = self._new_packer(data)
                except UserError as error:  # Each file asks, and would wait to be told the same.
                    self._packer = error
        if isinstance(self._packer, UserError):
            raise UserError(str(self._packer))
        return self._packer

    def _new_packer(self, data: Data) -> bytes:
        from lm_assets.data.packing import pickled_packer

        request = (self.files.folder(), self.setup, data)
        # A model's own code may need torch, and once torch is loaded there is nothing to save.
        if self.setup.trust_remote_code or "torch" in sys.modules:
            return pickled_packer(*request)
        return without_torch(pickled_packer, *request)
