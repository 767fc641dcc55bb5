"""Which assets a recipe has, and the node of each."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

from lm_assets.data.readers.source_file import SourceFile
from lm_assets.engine.kind import AssetKind
from lm_assets.engine.node import Node, with_upstream
from lm_assets.engine.resolve.recipe import ResolvedRecipe
from lm_assets.errors import UserError


class Graph:
    """Its layout needs the recipes, and at most a file's first rows. A node reads what identifies it."""

    def __init__(
        self,
        resolved: ResolvedRecipe,
        kinds: Iterable[AssetKind[Any]],
        opened: dict[str, "Graph"] | None = None,
        given: Callable[[str], Node | None] = lambda asset: None,
    ) -> None:
        """`given` supplies the nodes that are not to be derived from the recipe."""
        self._given = given
        self.resolved, self.kinds = resolved, {kind.name: kind for kind in kinds}
        self.store, self.name, self.recipe = resolved.store, resolved.name, resolved.recipe
        inputs = {name: kind.inputs(resolved.lineage) for name, kind in self.kinds.items()}
        present = {
            name: assets
            for name, assets in inputs.items()
            if assets is not None and self.kinds[name].is_present(resolved)
        }
        self.layout = {
            name: [
                *assets,
                *filter(present.__contains__, self.kinds[name].uses),
                *self.kinds[name].borrows(resolved),
            ]
            for name, assets in present.items()
        }
        """Each asset, with those that it is built from."""
        self._nodes: dict[object, Node] = {}
        self._opened = {} if opened is None else opened
        """Shared with the recipes that it is built from, so that each has one graph."""
        self._opened[self.name] = self

    def with_upstream(self) -> list["Graph"]:
        """The graphs of the recipes that it is built from, in dependency order, and then itself."""
        return list(dict.fromkeys(self._graphs_behind(self.layout)))

    def _graphs_behind(self, assets: Iterable[str]) -> Iterator["Graph"]:
        """It follows assets, not recipes, since a sweep's base model needs none of the sweep's variants."""
        for name in self._foreign_inputs(assets):
            recipe, _, asset = name.partition("/")
            yield from self.of(recipe)._graphs_behind([asset])
        yield self

    def _foreign_inputs(self, assets: Iterable[str]) -> list[str]:
        inputs = dict.fromkeys(name for asset in assets for name in self.layout.get(asset, ()))
        further = (
            self._foreign_inputs(local) if (local := [name for name in inputs if "/" not in name]) else []
        )
        return list(dict.fromkeys([*further, *(name for name in inputs if "/" in name)]))

    def node(self, asset: str) -> Node:
        if given := self._given(asset):
            return given
        recipe, _, name = asset.rpartition("/")
        is_input = any(asset in inputs for inputs in self.layout.values())
        if recipe and (is_input or recipe in (graph.name for graph in self.with_upstream())):
            return self.of(recipe).node(name)
        if asset not in (known := [name for name in self.layout if not self.kinds[name].partitioned]):
            raise UserError(f"The recipe `{self.name}` has no `{asset}` to build; it has {', '.join(known)}.")
        if asset not in self._nodes:
            self._nodes[asset] = self.kinds[asset].node(self)
        return self._nodes[asset]

    def file_node(self, asset: str, file: SourceFile, hidden: bool = False) -> Node:
        if (key := (asset, file, hidden)) not in self._nodes:
            self._nodes[key] = self.kinds[asset].file_node(self, file, hidden)
        return self._nodes[key]

    def of(self, recipe: str) -> "Graph":
        if recipe in self._opened:
            return self._opened[recipe]
        parent = self.resolved.parent
        resolved = parent if parent and parent.name == recipe else ResolvedRecipe(self.store, recipe)
        return type(self)(resolved, self.kinds.values(), self._opened)

    def has_gpu_upstream(self, asset: str) -> bool:
        inputs = self.layout[asset]
        if self.kinds[asset].partitioned:  # It does not wait for the base, though it uses its tokenizer.
            inputs = [name for name in inputs if "/" in name or self.kinds[name].partitioned]
        return any("/" in name or self.kinds[name].gpu or self.has_gpu_upstream(name) for name in inputs)

    def warm_up(self, assets: Iterable[str]) -> None:
        """Has the back end get ready for a job, without waiting, if any of these needs a model to run."""
        for asset in assets:
            if self.kinds[asset].gpu or self.has_gpu_upstream(asset):
                with suppress(UserError, OSError):  # Building the asset says what is wrong.
                    if any(node.gpu and not node.stored() for node in with_upstream([self.node(asset)])):
                        return self.resolved.backend.warm_up(self.recipe.train.processes)
