"""What a checkpoint's files call a layer. Servers go by that, and transformers may load it under another."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from safetensors import safe_open

from lm_assets.errors import UserError
from lm_assets.models.families.file_patterns import WEIGHTS


def published_names(layers: list[str], base: Path) -> dict[str, str]:
    stored: set[str] = set()
    for path in base.glob(WEIGHTS[0][0]):
        with safe_open(path, "numpy") as file:
            stored |= {key.rpartition(".")[0] for key in file.keys()}  # noqa: SIM118
    if not stored:  # Checkpoints that have no safetensors are older than the renaming.
        return {layer: layer for layer in layers}
    published = _stacks(stored)
    names: dict[str, str] = {}
    for loaded, wanted in _stacks(layers).items():
        # A tower's blocks may hold layers of the same names, so the stack's name breaks a tie.
        stack = max(
            published, key=lambda name: (len(wanted & published[name]), len(_words(name) & _words(loaded)))
        )
        if missing := sorted(wanted - published[stack]):
            raise UserError(
                f"serving_adapter: the base's files have no layer like {loaded}{missing[0]}, so a server "
                "would pass over it. Serve `merged_model`, or put that layer in `adapter.ignore`."
            )
        # Servers restore the outer name that a checkpoint of a bare decoder lacks, as GPT-2's does.
        names |= {
            loaded + rest: (loaded if loaded.endswith(f".{stack}") else stack) + rest for rest in wanted
        }
    return {layer: names[layer] for layer in layers}


def _stacks(names: Iterable[str]) -> dict[str, set[str]]:
    """`model.layers.0.mlp` is `0.mlp` in the stack `model.layers.`."""
    stacks = defaultdict(set)
    for name in sorted(names):
        at = block.start() if (block := re.search(r"(?<=\.)\d+\.", name)) else name.rfind(".") + 1
        stacks[name[:at]].add(name[at:])
    return stacks


def _words(name: str) -> set[str]:
    return set(name.split("."))
