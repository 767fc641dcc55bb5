"""Saves and loads the sharded tensors of a checkpoint, for any number of processes.

`weights.pt` and its like hold the unsharded tensors, and for each sharded one a meta tensor of its shape.
Each process saves its rows in a file such as `weights.0-of-2.safetensors`. The metadata there gives their
offsets in the form that torch.distributed.checkpoint reads.
"""

import json
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save

from lm_assets.models.distributed.sharding import row_range
from lm_assets.store.atomic import sync

Share = tuple[int, int]
"""A process's rank, and the number of processes that the rows are spread over."""


@dataclass(frozen=True)
class Shard:
    """One process's rows of a tensor of this shape."""

    rows: torch.Tensor
    shape: torch.Size


def split(tensors: dict[str, Any], share: Share) -> dict[str, Any]:
    """This process's files, for `Checkpoints.save`. Each entry is a nested dictionary, with some `Shard`s."""
    files: dict[str, Any] = {}
    for kind, tree in tensors.items():
        shards: dict[str, Shard] = {}
        outline = _map_leaves(tree, partial(_take_shard, shards))
        if not share[0]:
            files[kind] = outline
        if shards:
            files[_name(kind, share)] = partial(_write, shards, share)
    return files


def fill(kind: str, outline: Any, names: Iterable[str], fetch: Callable[[str], Path], share: Share) -> Any:
    """Puts this process's rows in place of the meta tensors. It fetches only the files that hold some."""
    if not (savers := next((int(m[1]) for n in names if (m := re.search(r"-of-(\d+)\.", n))), 0)):
        return outline
    fetch = cache(fetch)

    def load(key: str, value: Any) -> Any:
        if not (torch.is_tensor(value) and value.is_meta):
            return value
        wanted, pieces = row_range(len(value), *share), [value.new_empty(0, *value.shape[1:], device="cpu")]
        for saver in range(savers):
            saved = row_range(len(value), saver, savers)
            if (start := max(wanted.start, saved.start)) < (stop := min(wanted.stop, saved.stop)):
                with safe_open(fetch(_name(kind, (saver, savers))), "pt") as file:
                    pieces.append(file.get_slice(key)[start - saved.start : stop - saved.start])
        return torch.cat(pieces)

    return _map_leaves(outline, load)


def _name(kind: str, share: Share) -> str:
    return f"{kind}.{share[0]}-of-{share[1]}.safetensors"


def _map_leaves(tree: Any, change: Callable[[str, Any], Any], key: str = "") -> Any:
    """`change` gets each leaf of a nested dictionary, with its dotted key."""
    if not isinstance(tree, dict):
        return change(key, tree)
    return {name: _map_leaves(tree[name], change, f"{key}.{name}".removeprefix(".")) for name in tree}


def _take_shard(shards: dict[str, Shard], key: str, value: Any) -> Any:
    if not isinstance(value, Shard):
        return value
    if len(value.rows):
        shards[key] = value
    return value.rows.new_empty(value.shape, device="meta")


def _write(shards: dict[str, Shard], share: Share, path: Path) -> None:
    offsets = {
        key: {"saved_offsets": [row_range(shard.shape[0], *share).start] + [0] * (len(shard.shape) - 1)}
        for key, shard in shards.items()
    }
    metadata = {"format": "pt", "DCP_SHARDING_INFO": json.dumps(offsets), "DCP_VERSION": "1.0"}
    # `save_file` would report a full disk as something other than an `OSError`.
    path.write_bytes(save({key: shard.rows.contiguous() for key, shard in shards.items()}, metadata))
    sync(path)
