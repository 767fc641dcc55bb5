"""base_weights: a Hub model, a folder, a random initialisation, or another recipe's result."""

import os
import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lm_assets.errors import UserError
from lm_assets.stages import launch
from lm_assets.stages.card import CARD
from lm_assets.stages.layout import handed_on
from lm_assets.stages.node import Node, Work
from lm_assets.store.hashing import file_stamp, hash_value

if TYPE_CHECKING:
    from lm_assets.stages.graph import Graph


def node(graph: "Graph") -> Node:
    if graph.parent:
        return _from_recipe(graph, graph.parent)
    if graph.recipe.model.init == "random":
        return _random(graph)
    files = graph.model_files
    stamps = {path: file_stamp(path) for path in files.weights().values()} if files.local else {}

    def build(work: Work) -> dict[str, Any]:
        # Hub weights are links into the Hub's cache, so damage to the stored ones is damage to that too.
        damaged = graph.store.result_path("base_weights", work.fingerprint).exists()
        for name, path in files.small_files().items():
            _place(path, work.folder / name, link=False)
        for name, path in files.weights(afresh=damaged).items():
            # A user may overwrite their own files in place, so those are copied.
            _place(path, work.folder / name, link=not files.local)
        if any(file_stamp(path) != stamp for path, stamp in stamps.items()):
            raise UserError(f"model.name: {files.name} changed while it was being read; run again.")
        return {"architecture": files.config.get("model_type"), "commit": files.commit, **_size(work.folder)}

    return Node(graph.name, "base_weights", 1, {}, {"model": files.model_hash()}, build)


def _from_recipe(graph: "Graph", parent: "Graph") -> Node:
    source = parent.node(handed_on(graph.lineage))

    def build(work: Work) -> dict[str, Any]:
        result = work.result(source)
        for name in result.manifest["files"].keys() - {"losses.json", CARD}:
            _place(result.path / name, work.folder / name, link=True)
        return _size(work.folder)

    return Node(graph.name, "base_weights", 1, {}, {"model": source.fingerprint}, build, [source])


def _random(graph: "Graph") -> Node:
    model, tokenizing = graph.recipe.model, graph.tokenizing
    settings = {
        "model.config": model.config,
        "model.add_tokens": tokenizing.setup.add_tokens,
        "train.seed": graph.recipe.train.seed,
    }
    start = None if "model_type" in model.config else graph.model_files.config
    inputs = {"model": hash_value(start), "tokenizer": tokenizing.files.tokenizer_hash}

    def build(work: Work) -> dict[str, Any]:
        job = graph.job("initialise", work, base=graph.model_files.folder())
        return launch.run_job(job, work.log) | _size(work.folder)

    return Node(graph.name, "base_weights", 1, settings, inputs, build)


def _place(source: Path, target: Path, link: bool) -> None:
    target.parent.mkdir(exist_ok=True)
    if link:
        try:
            return os.link(source.resolve(), target)
        except OSError:  # Another file system.
            pass
    shutil.copyfile(source, target)


def _size(folder: Path) -> dict[str, float]:
    return {"size_gb": sum(path.stat().st_size for path in folder.rglob("*")) / 1e9}
