"""Gives llama.cpp's converter a tokenizer in the form that it reads, and that tokenizes as in training."""

import json
import shutil
from pathlib import Path
from typing import Any

_SPACE = "▁"
_PHI3_TOKENS = {"<unk>", "<s>", "</s>", "<|endoftext|>"}


def write_sentencepiece(tokenizer: Any, original: Path, path: Path) -> bool:
    """Writes the tokenizer as a SentencePiece model. Returns False for another kind of vocabulary.

    One with merges is made from the tokenizer of training, since `original` may be missing or out of date.
    """
    model = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
    if model["type"] == "Unigram" and original.is_file():
        shutil.copyfile(original, path)
        return True
    if not (model["type"] == "BPE" and model["byte_fallback"]):
        return False
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    # SentencePiece joins first the pair that gives the piece with the highest score.
    scores: dict[str, float] = {}
    for left, right in model["merges"]:
        scores.setdefault(left + right, -float(len(scores)))
    least = -float(len(scores))
    pieces = {index: piece for piece, index in model["vocab"].items()}
    unknown = model["vocab"].get(model["unk_token"], tokenizer.eos_token_id)
    bytes_ = {f"<0x{value:02X}>" for value in range(256)}
    has_all_bytes = bytes_ <= model["vocab"].keys()
    written = ModelProto(trainer_spec={"model_type": "BPE", "byte_fallback": has_all_bytes})
    for index in range(max(max(pieces), unknown) + 1):
        piece = pieces.get(index, f"[PAD{index}]")
        kind = "UNKNOWN" if index == unknown else "BYTE" if has_all_bytes and piece in bytes_ else "NORMAL"
        written.pieces.add(piece=piece, score=scores.get(piece, least), type=kind)
    path.write_bytes(written.SerializeToString())
    return True


def added_tokens(tokenizer: Any) -> dict[str, Any]:
    """The `added_tokens_decoder` setting, which the converter reads and transformers no longer writes."""
    added = tokenizer.added_tokens_decoder
    return {
        str(index): {"content": token.content, "special": token.special} for index, token in added.items()
    }


def adds_space(tokenizer: Any, prompt: str) -> bool:
    """Whether text gains a leading space. llama.cpp has one rule for the start and after a special token."""
    lead = next((token for token in tokenizer.get_added_vocab() if prompt.startswith(token)), "")
    return _SPACE in "".join(tokenizer.tokenize(lead + "a")[bool(lead) :])


def name_suffix(tokenizer: Any) -> str:
    """llama.cpp lets special tokens swallow the space after them only in a model that is named so."""
    strips = any(token.rstrip for token in tokenizer.added_tokens_decoder.values())
    return " (phi3)" if strips and tokenizer.get_added_vocab().keys() >= _PHI3_TOKENS else ""
