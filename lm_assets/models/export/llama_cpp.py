"""Runs llama.cpp's converter, quantiser and tokenizer."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from lm_assets.errors import UserError

CONVERTER, QUANTISER, TOKENIZER = "convert_hf_to_gguf.py", "llama-quantize", "llama-tokenize"
UNQUANTISED = ("f32", "f16", "bf16")
_ADVICE = "A newer llama.cpp may take it; otherwise serve the plain transformers model."


def find(program: str) -> str | None:
    return shutil.which(program, os.R_OK)


def check(folder: Path) -> None:
    """Refuses a config or tokenizer that cannot be converted. The folder needs no weights."""
    done = _convert(folder, "--vocab-only", "--outtype=f16", "--outfile", folder / "vocabulary.gguf")
    # Any other failure may come from the lack of weights.
    if done.returncode and re.search(r"Model \w+ is not supported|in set_vocab", done.stderr):
        raise _refusal(CONVERTER, done)


def convert(folder: Path, target: Path, name: str, quantize: str, flags: dict[str, bool]) -> None:
    """Writes a GGUF file. `flags` are tokenizer settings, which the converter gets wrong for some models."""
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


def tokenize(model: Path, text: str) -> list[int] | None:
    """The ids that llama.cpp gives a text, with any BOS that it adds. None if it has no tokenizer here."""
    if not find(TOKENIZER):
        return None
    done = _run(TOKENIZER, "--model", model, "--ids", "--no-escape", "--prompt", text)
    if done.returncode:
        raise _refusal(TOKENIZER, done)
    return json.loads(done.stdout.splitlines()[-1])


def _convert(*arguments: Any) -> subprocess.CompletedProcess[str]:
    return _run(sys.executable, find(CONVERTER), *arguments)


def _run(*command: Any) -> subprocess.CompletedProcess[str]:
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    return subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", env=offline
    )


def _refusal(program: str, done: subprocess.CompletedProcess[str]) -> UserError:
    if unknown := re.search(r"Model (\w+) is not supported", done.stderr):
        return UserError(f"gguf_model: llama.cpp does not know the architecture {unknown[1]}. {_ADVICE}")
    if "pre-tokenizer was not recognized" in done.stderr:
        return UserError(f"gguf_model: llama.cpp does not know how this tokenizer splits text. {_ADVICE}")
    lines = (done.stderr.strip() or f"status {done.returncode}").splitlines()
    causes = [line for line in lines if re.search(r"error loading model|failed to quantize:", line)]
    return UserError(f"gguf_model: {program} failed ({(causes or lines[-1:])[0]}). {_ADVICE}")
