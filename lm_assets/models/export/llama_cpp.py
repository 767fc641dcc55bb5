"""Runs llama.cpp's converter, quantiser and tokenizer, and a model in it."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np

from lm_assets.errors import UserError

CONVERTER, QUANTISER, TOKENIZER = "convert_hf_to_gguf.py", "llama-quantize", "llama-tokenize"
RUNNER = "llama-perplexity"
UNQUANTISED = ("f32", "f16", "bf16")
# On the CPU, with no rounding in attention, and with no second copy of the weights. They are given as
# variables, since a release passes over those that it does not know.
_PLAIN_RUN = {
    "LLAMA_ARG_DEVICE": "none",
    "LLAMA_ARG_FLASH_ATTN": "off",
    "LLAMA_ARG_CACHE_TYPE_K": "f32",
    "LLAMA_ARG_CACHE_TYPE_V": "f32",
    "LLAMA_ARG_REPACK": "false",
}
_UNKNOWN_TOWER = re.compile(r"Model (\w+) is not supported|ValueError: Unsupported model type: (\w+)")
_ADVICE = "A newer llama.cpp may take it; otherwise serve the plain transformers model."


def find(program: str) -> str | None:
    return shutil.which(program, os.R_OK)


def check(folder: Path) -> None:
    """Refuses a config or tokenizer that cannot be converted. The folder needs no weights."""
    done = _convert(folder, "--vocab-only", "--outtype=f16", "--outfile", folder / "vocabulary.gguf")
    # Any other failure may come from the lack of weights.
    if done.returncode and re.search(r"Model \w+ is not supported|in set_vocab", done.stderr):
        raise _refusal(CONVERTER, done)


def convert(folder: Path, target: Path, name: str, quantize: str, flags: dict[str, bool]) -> dict[str, Path]:
    """Writes a GGUF file. `flags` are tokenizer settings, which the converter gets wrong for some models.

    Returns the files by number format: the target, after any in `folder` that it was quantized from.
    """
    first = folder / target.name if find(QUANTISER) else target
    kind = quantize if quantize in UNQUANTISED else "f16"
    if (done := _convert(folder, f"--model-name={name}", "--outfile", first, "--outtype", kind)).returncode:
        raise _refusal(CONVERTER, done)
    if first != target:
        options = [
            ("--override-kv", f"tokenizer.ggml.{key}=bool:{json.dumps(on)}") for key, on in flags.items()
        ]
        if (done := _run(QUANTISER, *sum(options, ()), first, target, quantize.upper())).returncode:
            raise _refusal(QUANTISER, done)
    return {kind: first} | {quantize: target}


def check_projector(folder: Path) -> None:
    """Refuses a vision tower that cannot be converted. The folder needs no weights."""
    done = _convert(folder, "--mmproj", "--outtype=f16", "--outfile", folder / "tower.gguf")
    if done.returncode and _UNKNOWN_TOWER.search(done.stderr):
        raise _projector_refusal(done)


def convert_projector(folder: Path, target: Path, name: str, quantize: str) -> None:
    """Writes the vision tower and its projector, which are not quantized."""
    kind = quantize if quantize in UNQUANTISED else "f16"
    done = _convert(folder, "--mmproj", f"--model-name={name}", "--outfile", target, "--outtype", kind)
    if done.returncode:
        raise _projector_refusal(done)


def tokenize(model: Path, text: str) -> list[int] | None:
    """The ids that llama.cpp gives a text, with any BOS that it adds. None if it has no tokenizer here."""
    if not find(TOKENIZER):
        return None
    done = _run(TOKENIZER, "--model", model, "--ids", "--no-escape", "--prompt", text)
    if done.returncode:
        raise _refusal(TOKENIZER, done)
    return json.loads(done.stdout.splitlines()[-1])


def log_probabilities(model: Path, text: str, length: int, scratch: Path) -> tuple[list[int], np.ndarray]:
    """Runs a model on the start of a text, which must have at least twice `length` tokens.

    Returns the tokens, and the log-probabilities that follow each of the last ones, about half of them.
    llama.cpp raises those that are more than 16 below the highest to that floor.
    """
    saved = scratch / "probe.logits"
    options = f"--ctx-size {length} --batch-size {length} --chunks 1".split()
    options += ["--override-kv", "tokenizer.ggml.add_eos_token=bool:false"]  # It would refuse to run.
    done = _run(RUNNER, "--model", model, "--prompt", text, "--kl-divergence-base", saved, *options)
    if done.returncode or not saved.exists():
        raise _refusal(RUNNER, done)
    content = saved.read_bytes()
    saved.unlink()
    _, vocabulary, _, *tokens = np.frombuffer(content, "i4", 3 + length, len(b"_logits_")).tolist()
    row = np.dtype([("scale", "f4", 1), ("floor", "f4", 1), ("steps", "u2", vocabulary + vocabulary % 2)])
    rows = np.frombuffer(content, row, offset=len(b"_logits_") + 4 * (3 + length))
    return tokens[:-1], rows["floor"] + rows["scale"] * rows["steps"][:, :vocabulary]


def _convert(*arguments: Any) -> subprocess.CompletedProcess[str]:
    return _run(sys.executable, find(CONVERTER), *arguments)


def _run(*command: Any) -> subprocess.CompletedProcess[str]:
    # A user's defaults for llama.cpp's options could change the model that it runs.
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_ARG_")}
    variables = inherited | _PLAIN_RUN | {"HF_HUB_OFFLINE": "1", "GGML_NO_BACKTRACE": "1"}
    return subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", env=variables
    )


def _projector_refusal(done: subprocess.CompletedProcess[str]) -> UserError:
    if not (unknown := _UNKNOWN_TOWER.search(done.stderr)):
        return _refusal(f"{CONVERTER} --mmproj", done)
    return UserError(
        f"gguf_model: llama.cpp cannot convert this vision tower ({unknown[1] or unknown[2]}), so the model "
        f"would not see the images that it was trained on. {_ADVICE}"
    )


def _refusal(program: str, done: subprocess.CompletedProcess[str]) -> UserError:
    if unknown := re.search(r"Model (\w+) is not supported", done.stderr):
        return UserError(f"gguf_model: llama.cpp does not know the architecture {unknown[1]}. {_ADVICE}")
    if "pre-tokenizer was not recognized" in done.stderr:
        return UserError(f"gguf_model: llama.cpp does not know how this tokenizer splits text. {_ADVICE}")
    lines = (done.stderr.strip() or f"status {done.returncode}").splitlines()
    causes = [
        line for line in lines if re.search(r"error loading model|failed to quantize:|GGML_ASSERT", line)
    ]
    return UserError(f"gguf_model: {program} failed ({(causes or lines[-1:])[0]}). {_ADVICE}")
