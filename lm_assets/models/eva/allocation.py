"""Shares rank out between layers, from the spectra that EVA's pass stored."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

from lm_assets.errors import UserError
from lm_assets.recipe.schema import Adapter

SPECTRA = "spectra.json"
COMPONENTS = "components.safetensors"
MEANS = "means.safetensors"


def read_spectra(folder: Path) -> list[dict[str, Any]]:
    return json.loads((folder / SPECTRA).read_bytes())


def allocate(spectra: list[dict[str, Any]], adapter: Adapter) -> dict[str, int]:
    """Each layer's rank, which may be 0."""
    pool = []
    for entry in spectra:
        if entry["tokens"] < adapter.max_rank:
            raise UserError(
                f"EVA needs at least {adapter.max_rank} tokens for ranks up to that, but the data gives "
                f"{entry['tokens']}; add data, lower `adapter.rank`, or set `adapter.init: default`."
            )
        variances = [
            s * s / max(entry["tokens"] - 1, 1) for s in entry["singular_values"][: adapter.max_rank]
        ]
        divisors = {"raw": 1.0, "ratio": entry["total_variance"], "sum": sum(variances), "max": variances[0]}
        scores = [variance / (divisors[adapter.eva.metric] or 1.0) for variance in variances]
        pool += [(score, layer) for layer in entry["layers"] for score in scores]
    layers = [layer for entry in spectra for layer in entry["layers"]]
    # The sort is stable, so a tie goes to the first of the layers that share a decomposition.
    best = sorted(pool, key=lambda scored: -scored[0])[: len(layers) * adapter.rank]
    counts = Counter(layer for _, layer in best)
    return {layer: counts[layer] for layer in layers}
