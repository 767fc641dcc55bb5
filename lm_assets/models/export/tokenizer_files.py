"""Saves a tokenizer beside a result. Nothing here imports torch."""

import shutil
from pathlib import Path
from typing import Any

from lm_assets.data.tokenizing.template_defaults import with_real_date
from lm_assets.models.families.file_patterns import VOCABULARIES, matching


def save_tokenizer(tokenizer: Any, source: Path, folder: Path) -> None:
    """Its chat template gets the real date back, which training had pinned."""
    pinned = tokenizer.chat_template
    try:
        tokenizer.chat_template = with_real_date(pinned)
        tokenizer.save_pretrained(folder)
    finally:
        tokenizer.chat_template = pinned
    # transformers leaves out a SentencePiece model, which llama.cpp needs.
    for name, path in matching(source, VOCABULARIES).items():
        shutil.copyfile(path, folder / name)
