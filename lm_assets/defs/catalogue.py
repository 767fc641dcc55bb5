"""A recipe's assets as Dagster knows them. All of it comes from the kinds of asset."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Self

import dagster as dg

from lm_assets.assets.kinds import kind_of, open_graph
from lm_assets.assets.sweep.sweep import Sweep, compared_by
from lm_assets.engine.graph import Graph
from lm_assets.recipe.loader import drops_losers
from lm_assets.registry.opening import open_project
from lm_assets.store.store import Store

_STAND_IN = "It stands in until the recipe's fault is mended."


def asset_key(recipe: str, asset: str) -> dg.AssetKey:
    return dg.AssetKey(asset if recipe == "default" else [recipe, asset])


def identifier(recipe: str) -> str:
    """Dagster's names take neither dots nor hyphens, and `a-b` must stay apart from `a_b`."""
    return recipe.replace("-", "__").replace(".", "_dot_")


@dataclass(frozen=True)
class Entry:
    """One asset's place in the graph."""

    inputs: list[str]
    gpu_upstream: bool
    checks: dict[str, str | None] = field(default_factory=dict)
    code_version: str | None = None


@dataclass(frozen=True)
class Catalogue:
    """Plain data, so that a run can be given the one that its server loaded."""

    project: Path
    name: str
    assets: dict[str, Entry]
    sweep: str | None = None
    """The recipe that this is a variant of."""
    compared_by: str | None = None
    """The asset that its sweep's tag selects. A sweep that drops losers builds its variants itself."""
    retrain: bool = False
    fault: str | None = None
    """Why the recipe does not load. Its assets are then stand-ins."""

    @classmethod
    def of(cls, graph: Graph, sweep: str | None = None, outdated: Mapping[str, str] | None = None) -> Self:
        """`outdated` gives the code version of each asset that is to show as unsynced."""
        recipe, versions = graph.recipe, outdated or {}
        assets = {}
        for name, inputs in graph.layout.items():
            checks = kind_of(name).checks(recipe)
            assets[name] = Entry(inputs, graph.has_gpu_upstream(name), checks, versions.get(name))
        project = graph.store.project
        tagged = None if sweep and drops_losers(project, sweep) else compared_by(recipe)
        return cls(project, graph.name, assets, sweep, tagged, recipe.retrain)

    @classmethod
    def load(cls, project: Path, name: str) -> Self:
        return cls.of(open_graph(Store(project), name))

    def graph(self) -> Graph:
        """Resolved afresh, since files and recipes change under a running server."""
        return open_graph(open_project(self.project), self.name)

    def key(self, asset: str) -> dg.AssetKey:
        recipe, _, name = asset.rpartition("/")
        return asset_key(recipe or self.name, name)

    @property
    def partitioned(self) -> list[str]:
        return [asset for asset in self.assets if kind_of(asset).partitioned]

    @property
    def followed(self) -> list[str]:
        """The partitioned assets that the sensor builds: those that the training set is made from."""
        return [asset for asset in takewhile("training_set".__ne__, self.assets) if asset in self.partitioned]

    @cached_property
    def partitions(self) -> dg.DynamicPartitionsDefinition:
        return dg.DynamicPartitionsDefinition(name=self.partitions_name)

    @property
    def partitions_name(self) -> str:
        return f"{identifier(self.name)}_files"

    @property
    def group(self) -> str:
        """The Dagster group. A variant's lies inside its sweep's."""
        if not self.sweep:
            return identifier(self.name)
        return f"{identifier(self.sweep)}/{re.sub('[.-]', '_', self.name[len(self.sweep) + 1 :])}"

    @cached_property
    def specs(self) -> dict[str, dg.AssetSpec]:
        sweeps = {self.compared_by: self.sweep, Sweep.name: self.name}
        return {
            asset: dg.AssetSpec(
                self.key(asset),
                deps=list(map(self.key, entry.inputs)),
                description=_STAND_IN if self.fault else kind_of(asset).description,
                group_name=self.group,
                code_version=entry.code_version,
                partitions_def=self.partitions if kind_of(asset).partitioned else None,
                skippable=kind_of(asset).partitioned,
                tags={"sweep": sweep[:63]} if (sweep := sweeps.get(asset)) else {},
            )
            for asset, entry in self.assets.items()
        }
