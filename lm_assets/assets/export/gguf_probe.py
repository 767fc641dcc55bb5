"""Runs a GGUF file in llama.cpp and its source in transformers, and refuses the file if they disagree."""

import json
import math
from functools import cache
from pathlib import Path

import numpy as np

from lm_assets.backends.local import LocalBackend
from lm_assets.engine.resolve.recipe import ResolvedRecipe
from lm_assets.errors import UserError
from lm_assets.models.export import llama_cpp
from lm_assets.models.families.context import context_length
from lm_assets.progress import Log
from lm_assets.worker.job import LOGITS, LogitsTask

_TEXT = 3 * (
    "The ferry left the harbour at 7:45, twenty minutes late, because fog lay over the bay. "
    '"How far is it to the island?" asked Mira. The captain said that it was 12.5 km, and that the return '
    "ticket cost $38.\n\ndef average(values):\n    return sum(values) / len(values)\n\n"
    "Plants turn light, water and carbon dioxide into sugar. In short, a good answer names the cause first, "
    "and then says what to do about it. She thanked him, found a seat by the window, and opened her book. "
    "By the time they reached the other side, the sun had come out.\n"
)
_TOKENS = 128
# llama.cpp reports no logit that is further below the highest than this.
_RANGE = 16
# For each number format, the largest `logit_error`: a share, or if that is more, a multiple of the error that
# rounding to bf16 gives the same model in transformers. docs/serving.md has the measurements.
_LIMITS = {
    "f32": (0.005, 0.5),
    "f16": (0.005, 0.5),
    "bf16": (0.01, 3),
    "q8_0": (0.15, 10),
    "q6_k": (0.3, 20),
    "q5_k_m": (0.6, 0),
    "q4_k_m": (0.8, 0),
    "q4_0": (0.9, 0),
    "q3_k_m": (0.9, 0),
}


def compare_with_source(
    resolved: ResolvedRecipe, source: Path, files: dict[str, Path], scratch: Path, log: Log
) -> float:
    """Returns the last file's error. `files` are by number format, as `llama_cpp.convert` gives them.

    Quantization can hide a wrong computation in its noise, so the file before it is compared too.
    """

    @cache
    def source_logits(tokens: tuple[int, ...]) -> np.ndarray:
        LocalBackend(resolved.store).run(resolved.job(LogitsTask(tokens), scratch, source), log)
        return np.load(scratch / LOGITS)

    length = min(_TOKENS, context_length(json.loads((source / "config.json").read_bytes())) or _TOKENS)
    log(f"Comparing llama.cpp's logits with transformers' on {length} tokens")
    for number_format, file in files.items():
        tokens, actual = llama_cpp.log_probabilities(file, _TEXT, length, scratch)
        exact, rounded = source_logits(tuple(tokens))[:, -len(actual) :]
        error = logit_error(actual, exact)
        least, times = _LIMITS[number_format]
        limit = max(least, times * logit_error(rounded, exact))
        # Activations that overflow in f16 may fit in the format that is exported.
        if error > limit and (error < math.inf or number_format == resolved.recipe.gguf.quantize):
            raise _refusal(number_format, error, limit)
    return error


def _refusal(number_format: str, error: float, limit: float) -> UserError:
    if error == math.inf:
        return UserError(
            f"gguf_model: in {number_format}, llama.cpp's logits are not finite; try `gguf.quantize: bf16`."
        )
    cause = (
        "It may ignore a setting of this model's config, such as `norm_topk_prob` or `sliding_window`. "
        "Try a newer llama.cpp, or serve the plain transformers model."
        if number_format in llama_cpp.UNQUANTISED
        else "This quantization loses too much of the model; choose a `gguf.quantize` with more bits."
    )
    return UserError(
        f"gguf_model: llama.cpp disagrees with transformers on a probe. In {number_format}, its logits are "
        f"off by {error:.1%} of their spread, where rounding explains up to {limit:.1%}. {cause}"
    )


def logit_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """The spread of the logits' differences as a share of the logits' own spread, at the median position.

    As a share, it means the same for a model that is sure of its answers and for one that is not. The median
    passes over the few positions at which rounding makes a router choose another expert.
    """
    if not np.isfinite(actual).all():
        return math.inf
    width, shares = min(actual.shape[1], expected.shape[1]), []  # The converter may pad the vocabulary.
    for pair in np.stack([actual[:, :width], expected[:, :width]], axis=1):
        pair = np.maximum(pair - pair.max(axis=1, keepdims=True), -_RANGE)
        theirs, ours = pair[:, pair.max(axis=0) > 0.01 - _RANGE]
        shares.append((theirs - ours).std() / max(ours.std(), 1e-6))
    return float(np.median(shares))
