"""The sharded tensors of a checkpoint, through torch.distributed.checkpoint (DCP).

`weights.pt` and its like hold what is whole, and for each sharded tensor a meta tensor of its shape. The rows
lie in DCP's safetensors files, one for each process, as in `weights.0-of-2.safetensors`. DCP's own metadata
and collectives are pickles, so each process runs it alone, and `Checkpoints` has them agree.
"""

import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import FileSystem
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from lm_assets.models.distributed.sharding import row_range

Share = tuple[int, int]
"""A process's rank, and the number of processes that the rows are spread over."""


@dataclass(frozen=True)
class Rows:
    """One process's rows of a tensor of this shape."""

    held: torch.Tensor
    shape: torch.Size

    def chunk(self, share: Share) -> dcp.ChunkStorageMetadata:
        first = row_range(self.shape[0], *share).start
        return dcp.ChunkStorageMetadata(torch.Size([first] + [0] * len(self.shape[1:])), self.held.shape)


def split(tensors: dict[str, Any], share: Share) -> dict[str, Any]:
    """This process's files, for `Checkpoints.save`. Each entry is a nested dictionary, with some `Rows`."""
    files: dict[str, Any] = {}
    for kind, tree in tensors.items():
        outline, rows = _outline(tree)
        if not share[0]:
            files[kind] = outline
        if rows:
            files[_name(kind, share)] = partial(_write, rows, share)
    return files


def fill(kind: str, outline: Any, names: Iterable[str], fetch: Callable[[str], Path], share: Share) -> Any:
    """Puts this process's rows in place of the meta tensors. It fetches only the files that hold some."""
    if not (savers := next((int(m[1]) for n in names if (m := re.search(r"-of-(\d+)\.", n))), 0)):
        return outline
    rows: dict[str, Rows] = {}
    needed: set[int] = set()

    def empty(key: str, value: Any) -> Any:
        if not (torch.is_tensor(value) and value.is_meta):
            return value
        held = torch.empty(len(own := row_range(len(value), *share)), *value.shape[1:], dtype=value.dtype)
        if own:
            rows[key] = Rows(held, value.shape)
            theirs = (row_range(len(value), saver, savers) for saver in range(savers))
            needed.update(
                at for at, span in enumerate(theirs) if span.start < own.stop and own.start < span.stop
            )
        return held

    tree = _each(outline, empty)
    if paths := [fetch(_name(kind, (saver, savers))) for saver in sorted(needed)]:
        reader = dcp.HuggingFaceStorageReader(str(paths[0].parent))
        reader.fs = _Listed(paths)
        with _alone():
            dcp.load(_held(rows), storage_reader=reader, planner=_LoadRows(rows, share), no_dist=True)
    return tree


def _name(kind: str, share: Share) -> str:
    return f"{kind}.{share[0]}-of-{share[1]}.safetensors"


def _each(tree: Any, change: Callable[[str, Any], Any], key: str = "") -> Any:
    if isinstance(tree, dict):
        return {name: _each(own, change, f"{key}.{name}".removeprefix(".")) for name, own in tree.items()}
    return change(key, tree)


def _outline(tree: Any) -> tuple[Any, dict[str, Rows]]:
    rows: dict[str, Rows] = {}

    def blank(key: str, value: Any) -> Any:
        if not isinstance(value, Rows):
            return value
        if len(value.held):
            rows[key] = value
        return value.held.new_empty(value.shape, device="meta")

    return _each(tree, blank), rows


def _held(rows: dict[str, Rows]) -> dict[str, Any]:
    return {key: own.held for key, own in rows.items()}


def _write(rows: dict[str, Rows], share: Share, path: Path) -> None:
    with TemporaryDirectory(dir=path.parent) as scratch, _alone():  # DCP names its file itself.
        writer = dcp.HuggingFaceStorageWriter(scratch, save_distributed=True)
        dcp.save(_held(rows), storage_writer=writer, planner=_SaveRows(rows, share), no_dist=True)
        (written,) = Path(scratch).glob("*.safetensors")
        written.replace(path)


@contextmanager
def _alone() -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            yield
    except dcp.CheckpointException as error:  # It is no `Exception`, and hides a full disk.
        raise error.failures[0][0] from None


class _Listed(FileSystem):
    """DCP's reader takes every file in the folder, and so also what has not been checked."""

    def __init__(self, paths: list[Path]) -> None:
        self.paths = paths

    def ls(self, path: Any) -> list[str]:
        return list(map(str, self.paths))


class _SaveRows(dcp.DefaultSavePlanner):
    def __init__(self, rows: dict[str, Rows], share: Share) -> None:
        super().__init__(flatten_state_dict=False)
        self.rows, self.share = rows, share

    def create_local_plan(self) -> dcp.SavePlan:
        def item(key: str, own: Rows) -> dcp.WriteItem:
            chunk = own.chunk(self.share)
            data = TensorWriteData(chunk, TensorProperties(own.held.dtype), own.shape)
            return dcp.WriteItem(MetadataIndex(key, chunk.offsets), WriteItemType.SHARD, tensor_data=data)

        return dcp.SavePlan([item(key, own) for key, own in self.rows.items()])

    def lookup_object(self, index: MetadataIndex) -> torch.Tensor:
        return self.rows[index.fqn].held.contiguous()


class _LoadRows(dcp.DefaultLoadPlanner):
    def __init__(self, rows: dict[str, Rows], share: Share) -> None:
        super().__init__(flatten_state_dict=False)
        self.rows, self.share = rows, share

    def create_local_plan(self) -> dcp.LoadPlan:
        saved: Any = self.metadata and self.metadata.state_dict_metadata
        return dcp.LoadPlan(
            [
                item
                for key, own in self.rows.items()
                for item in create_read_items_for_chunk_list(key, saved[key], [own.chunk(self.share)])
            ]
        )

    def lookup_tensor(self, index: MetadataIndex) -> torch.Tensor:
        return self.rows[index.fqn].held
