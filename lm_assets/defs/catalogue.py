"""A recipe's assets as Dagster knows them. All of it comes from the kinds of asset."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import dagster as dg

from lm_assets.assets.kinds import open_graph
from lm_assets.engine.graph import Graph
from lm_assets.store.shared import open_store
from lm_assets.store.store import Store


def asset_key(recipe: str, asset: str) -> dg.AssetKey:
    return dg.AssetKey(asset if recipe == "default" else [recipe, asset])


def identifier(recipe: str) -> str:
    """Dagster's names take neither dots nor hyphens, and `a-b` must stay apart from `a_b`."""
    return recipe.replace("-", "__").replace(".", "_dot_")


@dataclass(frozen=True)
class Catalogue:
    loaded: Graph
    """As the recipe was when the definitions were loaded. Only its layout is used."""
    sweep: str | None = None
    """The recipe that this is a variant of."""

    @classmethod
    def load(cls, project: Path, name: str, sweep: str | None = None) -> "Catalogue":
        return cls(open_graph(Store(project), name), sweep)

    @property
    def name(self) -> str:
        return self.loaded.name

    def graph(self) -> Graph:
        """Resolved afresh, since files and recipes change under a running server."""
        return open_graph(open_store(self.loaded.store.project), self.name)

    def key(self, asset: str) -> dg.AssetKey:
        recipe, _, name = asset.rpartition("/")
        return asset_key(recipe or self.name, name)

    @property
    def partitioned(self) -> list[str]:
        return [asset for asset in self.loaded.layout if self.loaded.kinds[asset].partitioned]

    @cached_property
    def partitions(self) -> dg.DynamicPartitionsDefinition:
        return dg.DynamicPartitionsDefinition(name=self.partitions_name)

    @property
    def partitions_name(self) -> str:
        return f"{identifier(self.name)}_files"

    @cached_property
    def specs(self) -> dict[str, dg.AssetSpec]:
        specs, recipe = {}, self.loaded.recipe
        # This one gives a variant all the figures that it is compared by.
        scored = "evaluation" if recipe.evaluation else recipe.result_asset
        for asset, inputs in self.loaded.layout.items():
            kind = self.loaded.kinds[asset]
            specs[asset] = dg.AssetSpec(
                self.key(asset),
                deps=list(map(self.key, inputs)),
                description=kind.description,
                group_name=identifier(self.name),
                code_version=kind.code_version(self.loaded.resolved),
                partitions_def=self.partitions if kind.partitioned else None,
                skippable=kind.partitioned,
                tags={"sweep": self.sweep[:63]} if self.sweep and asset == scored else {},
            )
        return specs
