"""`NAME-winner`: the variant that wins the sweep NAME."""

from collections.abc import Iterable
from typing import Any

from lm_assets.assets.sweep.sweep import Sweep, Winner
from lm_assets.engine.deferred import DeferredNode
from lm_assets.engine.graph import Graph
from lm_assets.engine.kind import AssetKind
from lm_assets.engine.node import Node, ResultOf
from lm_assets.engine.pinned import named_kind, stored_node
from lm_assets.engine.resolve.recipe import ResolvedRecipe
from lm_assets.errors import UserError
from lm_assets.progress import Log
from lm_assets.recipe.loader import recipe_names, sweep_won_by
from lm_assets.recipe.sweeps import WINNER
from lm_assets.store.outputs import current_output, fingerprint_at, output_path
from lm_assets.store.result import Result
from lm_assets.store.store import Store


def current_winner(store: Store, ref: str) -> Winner | None:
    """The winner in the sweep's current output, even if its file has gone. None for any other name."""
    if (sweep := ref.removesuffix(WINNER)) == ref:
        return None
    gone = sweep not in recipe_names(store.project) and fingerprint_at(output_path(store, sweep, Sweep.name))
    if not (gone or sweep_won_by(store.project, ref)):
        return None
    return _winner(sweep, current_output(store, sweep, Sweep.name))


def plain_name(store: Store, name: str) -> str:
    """For a command that reads a recipe: the variant that last won, or else the name itself."""
    winner = current_winner(store, name) if sweep_won_by(store.project, name) else None
    return winner["recipe"] if winner else name


class GraphWithWinners(Graph):
    """What is built from a winner's asset depends on the sweep, and then on that variant's asset."""

    def __init__(
        self,
        resolved: ResolvedRecipe,
        kinds: Iterable[AssetKind[Any]],
        opened: dict[str, Graph] | None = None,
    ) -> None:
        super().__init__(resolved, kinds, opened)
        self._sweeps = {
            name: f"{sweep}/{Sweep.name}"
            for inputs in self.layout.values()
            for name in inputs
            if (sweep := sweep_won_by(self.store.project, name.rpartition("/")[0]))
        }
        self.layout = {
            asset: list(dict.fromkeys(self._sweeps.get(name, name) for name in inputs))
            for asset, inputs in self.layout.items()
        }

    def node(self, asset: str) -> Node:
        if asset in self._sweeps and asset not in self._nodes:
            self._nodes[asset] = self._of_winner(self.node(self._sweeps[asset]), asset.partition("/")[2])
        return self._nodes.get(asset) or super().node(asset)

    def _of_winner(self, sweep: Node, asset: str) -> Node:
        def resolve(result_of: ResultOf, log: Log) -> Node:
            won = self.of(_winner(sweep.recipe, result_of(sweep))["recipe"]).node(asset)
            return stored_node(self, asset, won.fingerprint, [won])

        kind = named_kind(asset)
        return DeferredNode(kind, self, {}, {}, resolver=resolve, gpu=True, hidden=True, waits_for=[sweep])


def _winner(sweep: str, result: Result) -> Winner:
    if not result.metrics["winner"]:
        raise UserError(f"The sweep `{sweep}` has no winner. {result.metrics['warning']}")
    return result.metrics["winner"]
