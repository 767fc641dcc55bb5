"""A recipe's graph, with the other models that it may be built from: winners, parents and tags."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from lm_assets.assets.base.base_weights import TAG
from lm_assets.assets.base.plain_model import plain_model
from lm_assets.assets.sweep.sweep import Sweep
from lm_assets.assets.sweep.winners import winner_of
from lm_assets.engine.deferred import DeferredNode
from lm_assets.engine.graph import Graph
from lm_assets.engine.kind import AssetKind
from lm_assets.engine.node import Node, ResultOf
from lm_assets.engine.pinned import named_kind, recorded_graph, stored_node
from lm_assets.engine.resolve.recipe import ResolvedRecipe
from lm_assets.engine.resolve.tagged import tagged_model
from lm_assets.progress import Log
from lm_assets.recipe.loader import load_recipe, sweep_won_by
from lm_assets.store.runs import required_record

_MERGED = "merged_model"


class ProjectGraph(Graph):
    """Thresholds hold back only what ships, so a merged model that is built on is exempt, and hidden."""

    def __init__(
        self,
        resolved: ResolvedRecipe,
        kinds: Iterable[AssetKind[Any]],
        opened: dict[str, Graph] | None = None,
    ) -> None:
        super().__init__(resolved, kinds, opened)
        borrowed = {name for inputs in self.layout.values() for name in inputs if "/" in name}
        self._stand_ins = {name: other for name in borrowed if (other := self._stand_in(name))}
        """For some inputs from other recipes, the asset that the layout shows in their place."""
        self.layout = {
            asset: list(dict.fromkeys(self._stand_ins.get(name, name) for name in inputs))
            for asset, inputs in self.layout.items()
        }

    def node(self, asset: str) -> Node:
        if asset not in self._nodes and asset.startswith(TAG):
            self._nodes[asset] = self._of_tag(asset.removeprefix(TAG))
        elif asset not in self._nodes and asset in self._stand_ins:
            recipe, _, name = asset.partition("/")
            shown = self.node(self._stand_ins[asset])
            self._nodes[asset] = (
                self._of_winner(shown, name) if shown.asset == Sweep.name else self._of(recipe, name)
            )
        return self._nodes.get(asset) or super().node(asset)

    def _stand_in(self, name: str) -> str | None:
        recipe, _, asset = name.partition("/")
        if sweep := sweep_won_by(self.store.project, recipe):
            return f"{sweep}/{Sweep.name}"
        if asset == _MERGED and (other := load_recipe(self.store.project, recipe)).has_thresholds:
            return f"{recipe}/{other.result_asset}"
        return None

    def _of(self, recipe: str, asset: str) -> Node:
        node = (graph := self.of(recipe)).node(asset)
        return replace(node, hidden=True) if asset == _MERGED and graph.recipe.has_thresholds else node

    def _of_winner(self, sweep: Node, asset: str) -> Node:
        def resolve(result_of: ResultOf, log: Log) -> Node:
            won = self._of(winner_of(sweep.recipe, result_of(sweep))["recipe"], asset)
            return stored_node(self, asset, won.fingerprint, [won])

        kind = named_kind(asset)
        return DeferredNode(kind, self, {}, {}, resolver=resolve, gpu=True, hidden=True, waits_for=[sweep])

    def _of_tag(self, name: str) -> Node:
        """The tag's model as a plain transformers folder."""
        model = tagged_model(self.store, name)
        assert model
        record = required_record(self.store, model.fingerprint)
        record["lineage"][0]["evaluation"] = []
        graph, given = recorded_graph(self.store, name, record, [self.kinds[_MERGED]])
        trained = graph.recipe.result_asset
        given[trained] = stored_node(graph, trained, model.fingerprint, given.values())
        return (
            replace(graph.node(_MERGED), hidden=True)
            if plain_model(graph.resolved.lineage) == _MERGED
            else given[trained]
        )
