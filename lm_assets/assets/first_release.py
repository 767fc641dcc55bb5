"""How the first release identified its data. Its order of files follows these keys, so they never change."""

from typing import Any

import numpy as np

from lm_assets.data.dataset.digest import training_digest
from lm_assets.data.readers.source_file import SourceFile
from lm_assets.data.tokenizing.shards import read_columns
from lm_assets.engine.contents import was_built
from lm_assets.engine.kind import Nodes
from lm_assets.recipe.fingerprinting import settings_of
from lm_assets.store.hashing import hash_value
from lm_assets.store.result import Result
from lm_assets.store.store import Store

FIRST_COLUMNS = ("text", "prompt", "input", "completion", "system", "history", "messages", "tools")
_CORPUS = ("type", "source.columns", "source.records", "source.encoding", "source.sheet", "source.format")
_SHARD = ("model.add_tokens", "data.bos", "data.train_on", "data.separator")
_SET = ("overlong", "packing", "min_window", "attention", "deduplicate", "min_tokens", "max_tokens")


def file_order(graph: Nodes, files: list[SourceFile]) -> list[SourceFile]:
    """`allow_bad_rows` was in its keys. That moves a file now only for a training set that it made."""
    if len(files) < 2:
        return files
    resolved = graph.resolved
    counted = resolved.recipe.data.allow_bad_rows and was_built(
        resolved.store, "training_set", training_set_fingerprint(graph, files)
    )
    return sorted(files, key=lambda file: _member(graph, file, bool(counted)))


def training_set_fingerprint(graph: Nodes, files: list[SourceFile]) -> str:
    data = graph.resolved.recipe.data
    settings = settings_of("data", data, _SET) | {"data.max_length": graph.resolved.max_length}
    if not isinstance(data.validation, tuple):
        settings["data.validation"] = data.validation or 0
    members = sorted(_member(graph, file, with_bad_rows=True) for file in files)
    return hash_value(["training_set", 1, settings, {"packed_shards": members}])


def _member(graph: Nodes, file: SourceFile, with_bad_rows: bool) -> list[Any]:
    corpus, shard = (graph.file_node(asset, file) for asset in ("raw_corpus", "packed_shards"))
    settings = _only(corpus.settings, (*_CORPUS, "data.allow_bad_rows") if with_bad_rows else _CORPUS)
    if "source.columns" in settings:
        settings["source.columns"] = _only(settings["source.columns"], FIRST_COLUMNS)
    inputs = _only(shard.inputs, ("tokenizer", "template"))
    inputs["raw_corpus"] = hash_value(["raw_corpus", 1, settings, _only(corpus.inputs, ("file", "format"))])
    fingerprint = hash_value(["packed_shards", 1, _only(shard.settings, _SHARD), inputs])
    return [fingerprint, file.split or "unused", file.source.weight, file.excludes]


def _only(values: dict[str, Any], keys: tuple[str, ...]) -> dict[str, Any]:
    return {key: values[key] for key in keys if key in values}


def training_set_digest(store: Store, index: Result) -> str | None:
    columns = []
    for fingerprint, *_ in index.manifest["inputs"]["packed_shards"]:
        if not (shard := store.find("packed_shards", fingerprint)):
            return None
        columns.append(read_columns(shard.path, ["token_hash", "chat"]))
    hashes, chat = map(np.concatenate, zip(*columns, strict=True))
    attention = index.manifest["settings"].get("data.attention", "document")
    return training_digest(index.path, hashes, chat, index.metrics["max_length"], attention)
