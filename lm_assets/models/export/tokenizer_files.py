"""Saves a tokenizer beside a result. Nothing here imports torch."""

import shutil
from pathlib import Path
from typing import Any

from lm_assets.models.families.file_patterns import VOCABULARIES, matching


def save_tokenizer(tokenizer: Any, source: Path, folder: Path) -> None:
    """transformers leaves out a SentencePiece model, which llama.cpp needs."""
    tokenizer.save_pretrained(folder)
    for name, path in matching(source, VOCABULARIES).items():
        shutil.copyfile(path, folder / name)
