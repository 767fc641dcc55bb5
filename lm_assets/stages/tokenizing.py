"""A recipe's tokenizer: where it comes from, what the recipe does to it, and what identifies it."""

import pickle
import threading
from dataclasses import dataclass, field
from typing import Any

from lm_assets.data.tokenizer import TokenizerSetup, load_tokenizer
from lm_assets.recipe.schema import Data
from lm_assets.stages.model_files import ModelFiles
from lm_assets.store.hashing import hash_value

# transformers' lazy imports are not safe to start from two threads.
_LOADING = threading.Lock()


@dataclass
class Tokenizing:
    files: ModelFiles
    setup: TokenizerSetup
    _packer: bytes = field(default=b"", init=False)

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
                from lm_assets.data.packing import Packer

                self._packer = pickle.dumps(Packer.of(self.load(), data))
        return self._packer
