"""A recipe resolved against the files as they are now. Nothing here builds or writes."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from lm_assets.data import molecules
from lm_assets.data.sources import SourceFile, source_files
from lm_assets.data.tokenizer import TEMPLATE_NAMES, TokenizerSetup, template_source
from lm_assets.errors import UserError
from lm_assets.models.context import checked_length
from lm_assets.models.precision import resolve_precision
from lm_assets.recipe.loader import load_settings
from lm_assets.recipe.schema import Model
from lm_assets.recipe.settings import Ray
from lm_assets.stages import (
    base_weights,
    evaluation,
    gguf_model,
    hub_upload,
    launch,
    merged_model,
    packed_shards,
    raw_corpus,
    serving_adapter,
    svd_checkpoint,
    trained,
    training_set,
)
from lm_assets.stages.layout import asset_inputs, lineage
from lm_assets.stages.model_files import ModelFiles
from lm_assets.stages.node import Node, Work
from lm_assets.stages.tokenizing import Tokenizing
from lm_assets.stages.training_set import FileNodes
from lm_assets.store.store import Store
from lm_assets.training.job import Job

_STAGES: dict[str, Callable[["Graph"], Node]] = {
    "base_weights": base_weights.node,
    "training_set": training_set.node,
    "svd_checkpoint": svd_checkpoint.node,
    "lora_adapter": trained.node,
    "trained_model": trained.node,
    "evaluation": evaluation.node,
    "merged_model": merged_model.node,
    "serving_adapter": serving_adapter.node,
    "gguf_model": gguf_model.node,
    "hub_upload": hub_upload.node,
}


class Graph:
    def __init__(self, store: Store, name: str) -> None:
        self.store, self.name = store, name
        self.lineage = list(lineage(store.project, name).values())
        self.recipe = self.lineage[0]
        self.layout = asset_inputs(self.lineage)
        self.parent = Graph(store, self.recipe.model.recipe) if self.recipe.model.recipe else None
        self._nodes: dict[str, Node] = {}

    def node(self, asset: str) -> Node:
        if asset not in (whole := [name for name in self.layout if name in _STAGES]):
            raise UserError(f"The recipe `{self.name}` has no `{asset}` to build; it has {', '.join(whole)}.")
        if asset not in self._nodes:
            self._nodes[asset] = _STAGES[asset](self)
        return self._nodes[asset]

    def owner(self, node: Node) -> "Graph":
        return self.parent.owner(node) if self.parent and node.recipe != self.name else self

    @cached_property
    def sources(self) -> list[SourceFile]:
        return source_files(self.store.project, self.recipe.data)

    @cached_property
    def files(self) -> list[FileNodes]:
        return [self.file_nodes(file) for file in self.sources]

    def file_nodes(self, file: SourceFile) -> FileNodes:
        corpus = raw_corpus.node(self, file)
        return FileNodes(file, corpus, packed_shards.node(self, file, corpus))

    @cached_property
    def model(self) -> Model:
        """With the tokens that its record formats need."""
        data, model = self.recipe.data, self.recipe.model
        model = replace(model, trust_remote_code=any(r.model.trust_remote_code for r in self.lineage))
        formats = [
            (source.format or data.format or "").lower() for source in data.sources if not source.columns
        ]
        return (
            replace(model, add_tokens=model.add_tokens + molecules.TAGS)
            if "chemlactica" in formats
            else model
        )

    @cached_property
    def model_files(self) -> ModelFiles:
        return ModelFiles(
            self.store, "model.name", self.model.name or "", self.model.revision, self.model.trust_remote_code
        )

    @cached_property
    def tokenizing(self) -> Tokenizing:
        """Derived from the parent recipe, if any, so that data builds before the parent trains."""
        name = self.recipe.data.template
        template = template_source(self.store.project, name) if name else None
        trusted = self.model.trust_remote_code
        built_in = (name or "").lower() in TEMPLATE_NAMES
        setup = TokenizerSetup(list(self.model.add_tokens), template, built_in, self.recipe.data.bos, trusted)
        if self.parent:
            inherited = self.parent.tokenizing.setup
            setup = replace(
                setup if name else inherited,
                add_tokens=inherited.add_tokens + setup.add_tokens,
                bos=setup.bos,
            )
            return Tokenizing(self.parent.tokenizing.files, setup)
        named = self.model.tokenizer
        return Tokenizing(
            ModelFiles(self.store, "model.tokenizer", named, None, trusted) if named else self.model_files,
            setup,
        )

    @cached_property
    def config(self) -> dict[str, Any]:
        if self.parent:
            return self.parent.config
        overrides = self.model.config if self.model.init == "random" else {}
        return overrides if "model_type" in overrides else self.model_files.config | overrides

    @cached_property
    def max_length(self) -> int:
        return checked_length(self.recipe.data.max_length, self.config)

    @property
    def precision(self) -> str:
        precision = self.recipe.train.precision
        on_gpus = self.cluster and self.cluster.device == "gpu"
        return "bf16" if on_gpus and precision == "auto" else resolve_precision(precision)

    @cached_property
    def cluster(self) -> Ray | None:
        return load_settings(self.store.project).ray

    def run(self, job: Job, work: Work, processes: int = 1) -> dict[str, Any]:
        """Runs the job of a node that is tagged for the GPU, wherever the project says."""
        if not self.cluster:
            return launch.run_job(job, work.log, processes)
        from lm_assets.stages.ray_jobs import run_on_ray

        return run_on_ray(self.cluster, self.store, job, work.log, processes)

    def job(self, task: str, work: Work, **folders: Path) -> Job:
        recipe = self.recipe
        paths = {
            name: str(path)
            for name, path in (folders | {"tokenizer": self.tokenizing.files.folder()}).items()
        }
        train = replace(recipe.train, precision=self.precision)  # type: ignore[arg-type]
        data = training_set.for_worker(self, work) if task in ("decompose", "train") else None
        setup = self.tokenizing.setup
        return Job(
            task,
            str(work.folder),
            self.model,
            train,
            recipe.adapter,
            setup,
            paths,
            data,
            recipe.tracking,
            self.name,
        )
