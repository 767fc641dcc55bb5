"""base_weights: a Hub model, a folder, a random initialisation, or another recipe's result."""

import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from lm_assets.assets.base.plain_model import shares_weights
from lm_assets.backends.local import LocalBackend
from lm_assets.data.output.spec import OUTPUT_FORMAT
from lm_assets.engine.kind import AssetKind
from lm_assets.engine.node import Node, Nodes, Work
from lm_assets.engine.resolve.model_files import ModelFiles
from lm_assets.errors import UserError
from lm_assets.models.families.configs import check_supported
from lm_assets.recipe.schema import Recipe
from lm_assets.store.hashing import file_stamp, hash_value
from lm_assets.store.result import CARD, OUTPUT_REQUEST, ROW_LOSSES, SAMPLES, Result
from lm_assets.worker.job import InitialiseTask

TAG = "tag:"
"""Before a tag, it names that model's plain weights to a graph."""


class BaseMetrics(TypedDict):
    size_gb: float
    architecture: NotRequired[str | None]
    commit: NotRequired[str | None]
    parameters: NotRequired[int]


class BaseWeights(AssetKind[BaseMetrics]):
    """Raising its version retrains every model, since each is keyed by its base."""

    name = "base_weights"
    description = "The model that training starts from."

    def inputs(self, lineage: list[Recipe]) -> list[str]:
        child, *parents = lineage
        if not parents:
            return []
        merged = parents[0].adapter or (child.adapter and shares_weights(parents))
        return [f"{child.model.recipe}/{'merged_model' if merged else 'trained_model'}"]

    def settings(self, recipe: Recipe) -> dict[str, Any]:
        random = recipe.model.init == "random"
        return {"model.config": recipe.model.config, "train.seed": recipe.train.seed} if random else {}

    def node(self, graph: Nodes) -> Node:
        if handed_on := self.inputs(graph.resolved.lineage):
            return self._from_recipe(graph, graph.node(handed_on[0]))
        if graph.resolved.model.init == "random":
            return self._random(graph)
        return self.pretrained(graph, graph.resolved.model_files)

    def pretrained(self, graph: Nodes, files: ModelFiles) -> Node:
        if files.tagged:
            return self._from_recipe(graph, graph.node(TAG + files.name))
        if config := files.description["config"]:
            check_supported(config, files.with_code)
        stamps = {path: file_stamp(path) for path in files.weights().values()} if files.local else {}

        def build(work: Work) -> BaseMetrics:
            # Hub weights are links into the Hub's cache, so damage to the stored ones is damage to that too.
            damaged = files.store.result_path(self.name, work.fingerprint).exists()
            for name, path in files.small_files().items():
                place(path, work.folder / name, link=False)
            for name, path in files.weights(afresh=damaged).items():
                # A user may overwrite their files in place, so those are copied.
                place(path, work.folder / name, link=not files.local)
            if any(file_stamp(path) != stamp for path, stamp in stamps.items()):
                raise UserError(f"{files.key}: {files.name} changed while it was being read; run again.")
            architecture = files.config.get("model_type")
            return {"architecture": architecture, "commit": files.commit, "size_gb": _size_gb(work.folder)}

        return self.new_node(graph, build, {"model": files.model_hash()})

    def _from_recipe(self, graph: Nodes, source: Node) -> Node:
        def build(work: Work) -> BaseMetrics:
            of_training = {"losses.json", CARD, SAMPLES, ROW_LOSSES, OUTPUT_FORMAT, OUTPUT_REQUEST}
            copy_result(work.result(source), work.folder, without=of_training)
            return {"size_gb": _size_gb(work.folder)}

        return self.new_node(graph, build, {"model": source})

    def _random(self, graph: Nodes) -> Node:
        resolved = graph.resolved
        start = None if "model_type" in resolved.model.config else resolved.model_files.config

        def build(work: Work) -> BaseMetrics:
            job = resolved.job(InitialiseTask(), work.folder, resolved.model_files.folder())
            made = LocalBackend(resolved.store).run(job, work.log)
            return {"parameters": made["parameters"], "size_gb": _size_gb(work.folder)}

        inputs = {"model": hash_value(start), "tokenizer": resolved.tokenizer.files.tokenizer_hash}
        return self.new_node(graph, build, inputs, {"model.add_tokens": resolved.tokenizer.setup.add_tokens})


def copy_result(result: Result, folder: Path, without: set[str]) -> None:
    """Weights are linked. What a user might edit is copied, so that an edit changes one result alone."""
    for name in result.manifest["files"].keys() - without:
        place(result.path / name, folder / name, link=name.endswith((".safetensors", ".bin")))


def place(source: Path, target: Path, link: bool) -> None:
    target.parent.mkdir(exist_ok=True)
    if link:
        with suppress(OSError):  # Another file system.
            return os.link(source.resolve(), target)
    shutil.copyfile(source, target)


def _size_gb(folder: Path) -> float:
    return sum(path.stat().st_size for path in folder.rglob("*")) / 1e9
