"""A recipe's assets as Dagster knows them: keys, dependencies and code versions."""

from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path

import dagster as dg

from lm_assets.recipe.schema import Recipe
from lm_assets.stages import trained
from lm_assets.stages.graph import Graph
from lm_assets.stages.layout import EXPORTS, ON_GPU, PARTITIONED, asset_inputs, handed_on, lineage
from lm_assets.stages.svd_checkpoint import pass_settings
from lm_assets.store.hashing import hash_value
from lm_assets.store.shared import open_store

_DESCRIPTIONS = {
    "raw_corpus": "One source file as clean records, with its rejected rows.",
    "packed_shards": "One source file as tokens and a loss mask. It uses only the base's tokenizer.",
    "training_set": "Which records are trained on and which are held out, as an index over the shards.",
    "base_weights": "The model that training starts from.",
    "svd_checkpoint": "The principal components of each target layer's input, for EVA.",
    "lora_adapter": "The trained adapter, as a plain peft folder.",
    "trained_model": "The trained model, as a transformers folder.",
    "merged_model": "The result folded into a plain transformers model.",
    "evaluation": "The result's scores beside the base's, with every prediction.",
    "serving_adapter": "The adapter with one rank and no scale, for vLLM and llama.cpp.",
    "gguf_model": "The model as GGUF, for llama.cpp, with a Modelfile for Ollama.",
    "hub_upload": "A commit of the result to the Hugging Face Hub.",
}


def asset_key(recipe: str, asset: str) -> dg.AssetKey:
    return dg.AssetKey(asset if recipe == "default" else [recipe, asset])


def identifier(recipe: str) -> str:
    """Dagster's names take neither dots nor hyphens, and `a-b` must stay apart from `a_b`."""
    return recipe.replace("-", "__").replace(".", "_dot_")


@dataclass(frozen=True)
class Catalogue:
    project: Path
    name: str
    lineage: list[Recipe]
    sweep: str | None = None
    """The recipe that this is a variant of."""

    @classmethod
    def load(cls, project: Path, name: str, sweep: str | None = None) -> "Catalogue":
        recipes = list(lineage(project, name).values())
        asset_inputs(recipes)  # It refuses an upload of an asset that is not there.
        return cls(project, name, recipes, sweep)

    def graph(self) -> Graph:
        """Resolved afresh, since files and recipes change under a running server."""
        return Graph(open_store(self.project), self.name)

    def key(self, asset: str) -> dg.AssetKey:
        return asset_key(self.name, asset)

    @cached_property
    def partitions(self) -> dg.DynamicPartitionsDefinition:
        return dg.DynamicPartitionsDefinition(name=self.partitions_name)

    @property
    def partitions_name(self) -> str:
        return f"{identifier(self.name)}_files"

    @cached_property
    def specs(self) -> dict[str, dg.AssetSpec]:
        specs = {}
        for asset, inputs in asset_inputs(self.lineage).items():
            deps = [self.key(name) for name in inputs]
            if asset == "base_weights" and (parent := self.lineage[0].model.recipe):
                deps.append(asset_key(parent, handed_on(self.lineage)))
            specs[asset] = dg.AssetSpec(
                self.key(asset),
                deps=deps,
                description=_DESCRIPTIONS[asset],
                group_name=identifier(self.name),
                code_version=hash_value(self._settings(asset))[:12],
                partitions_def=self.partitions if asset in PARTITIONED else None,
                skippable=asset in PARTITIONED,
                tags={"sweep": self.sweep[:63]} if self.sweep and asset == self._scored else {},
            )
        return specs

    @property
    def _scored(self) -> str:
        """The asset that gives a variant all the figures that it is compared by."""
        return "evaluation" if self.lineage[0].evaluation else self.lineage[0].result_asset

    def has_gpu_upstream(self, asset: str) -> bool:
        own = asset_inputs(self.lineage)[asset]
        trained = asset in EXPORTS or any(name in ON_GPU for name in own)
        return trained or (len(self.lineage) > 1 and asset != "training_set")

    def _settings(self, asset: str) -> object:
        """An edit to this part of the recipe makes the asset show as stale."""
        recipe = self.lineage[0]
        data, model = recipe.data, recipe.model
        return {
            "raw_corpus": [data.format, data.allow_bad_rows],
            "packed_shards": [data.template, data.train_on, data.bos, data.separator, model.add_tokens],
            "training_set": [asdict(data), model.add_tokens, model.tokenizer],
            "base_weights": [model.name, model.revision, model.init, model.config],
            "svd_checkpoint": pass_settings(recipe),
            recipe.result_asset: trained.settings(recipe),
            "evaluation": [asdict(entry) for entry in recipe.evaluation],
            "gguf_model": asdict(recipe.gguf),
            "hub_upload": recipe.hub and asdict(recipe.hub),
        }.get(asset)
