"""Gives llama.cpp's converter a tokenizer in the form that it reads, and that tokenizes as in training."""

import json
import shutil
import struct
from pathlib import Path
from typing import Any

_SPACE = "▁"
# From sentencepiece_model.proto: kinds of piece, two fields of the trainer's spec, and a model type.
_NORMAL, _UNKNOWN, _BYTE, _MODEL_TYPE, _BYTE_FALLBACK, _BPE = 1, 2, 6, 3, 35, 2
_PHI3_TOKENS = {"<unk>", "<s>", "</s>", "<|endoftext|>"}


def write_sentencepiece(tokenizer: Any, original: Path, path: Path) -> bool:
    """False, with nothing written, for another kind of vocabulary.

    One with merges is made from the tokenizer of training, since `original` may be missing or out of date.
    """
    model = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
    if model["type"] == "Unigram" and original.is_file():
        shutil.copyfile(original, path)
        return True
    if not (model["type"] == "BPE" and model["byte_fallback"]):
        return False
    # SentencePiece joins first the pair that gives the piece with the highest score.
    scores: dict[str, float] = {}
    for left, right in model["merges"]:
        scores.setdefault(left + right, -float(len(scores)))
    least = -float(len(scores))
    pieces = {index: piece for piece, index in model["vocab"].items()}
    unknown = model["vocab"].get(model["unk_token"], tokenizer.eos_token_id)
    bytes_ = {f"<0x{value:02X}>" for value in range(256)}
    whole = bytes_ <= model["vocab"].keys()
    with path.open("wb") as file:
        for index in range(max(max(pieces), unknown) + 1):
            piece = pieces.get(index, f"[PAD{index}]")
            kind = _UNKNOWN if index == unknown else _BYTE if whole and piece in bytes_ else _NORMAL
            file.write(_message({1: _message({1: piece.encode(), 2: scores.get(piece, least), 3: kind})}))
        file.write(_message({2: _message({_MODEL_TYPE: _BPE, _BYTE_FALLBACK: int(whole)})}))
    return True


def _message(fields: dict[int, bytes | float | int]) -> bytes:
    """In protobuf's encoding. sentencepiece's own classes load only beside the newest protobuf."""
    encoded = b""
    for number, value in fields.items():
        if isinstance(value, bytes):
            encoded += _varint(number << 3 | 2) + _varint(len(value)) + value
        elif isinstance(value, float):
            encoded += _varint(number << 3 | 5) + struct.pack("<f", value)
        else:
            encoded += _varint(number << 3) + _varint(value)
    return encoded


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)


def added_tokens(tokenizer: Any) -> dict[str, Any]:
    """As `added_tokens_decoder`, which the converter reads and transformers no longer writes."""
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
