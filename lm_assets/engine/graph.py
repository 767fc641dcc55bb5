"""Which assets a recipe has, and the node of each."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

from lm_assets.data.readers.sources import SourceFile
from lm_assets.engine.kind import AssetKind
from lm_assets.engine.node import Node
from lm_assets.engine.resolved import ResolvedRecipe
from lm_assets.errors import UserError


class Graph:
    """Its layout needs no file but the recipes. A node reads the files that identify it."""

    def __init__(self, resolved: ResolvedRecipe, kinds: Iterable[AssetKind[Any]]) -> None:
        self.resolved, self.kinds = resolved, {kind.name: kind for kind in kinds}
        self.store, self.name, self.recipe = resolved.store, resolved.name, resolved.recipe
        inputs = {name: kind.inputs(resolved.lineage) for name, kind in self.kinds.items()}
        self.layout = {name: own for name, own in inputs.items() if own is not None}
        """Each asset, with those that it is built from."""
        self._nodes: dict[object, Node] = {}

    @cached_property
    def parent(self) -> "Graph | None":
        return Graph(self.resolved.parent, self.kinds.values()) if self.resolved.parent else None

    def node(self, asset: str) -> Node:
        if self.parent and asset.startswith(prefix := f"{self.parent.name}/"):
            return self.parent.node(asset.removeprefix(prefix))
        if asset not in (whole := [name for name in self.layout if not self.kinds[name].partitioned]):
            raise UserError(f"The recipe `{self.name}` has no `{asset}` to build; it has {', '.join(whole)}.")
        if asset not in self._nodes:
            self._nodes[asset] = self.kinds[asset].node(self)
        return self._nodes[asset]

    def file_node(self, asset: str, file: SourceFile, hidden: bool = False) -> Node:
        if (key := (asset, file, hidden)) not in self._nodes:
            self._nodes[key] = self.kinds[asset].file_node(self, file, hidden)
        return self._nodes[key]

    def owner(self, node: Node) -> "Graph":
        return self.parent.owner(node) if self.parent and node.recipe != self.name else self

    def has_gpu_upstream(self, asset: str) -> bool:
        """A file's result waits for no model, though it uses a model's tokenizer."""
        if self.kinds[asset].partitioned:
            return False
        own = self.layout[asset]
        return any("/" in name or self.kinds[name].gpu or self.has_gpu_upstream(name) for name in own)
