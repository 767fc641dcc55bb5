"""What the exports share: the recipe's thresholds hold each of them back."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from lm_assets.engine.kind import AssetKind, Metrics, Nodes
from lm_assets.engine.node import Build, Node
from lm_assets.errors import UserError
from lm_assets.evaluation import scores
from lm_assets.recipe.schema import Recipe
from lm_assets.store.outputs import output_path
from lm_assets.store.result import Result


class Export(AssetKind[Metrics]):
    on_request = True

    def source(self, lineage: list[Recipe]) -> str | None:
        """The asset that it exports, or None where the recipe has no such export."""
        raise NotImplementedError

    def inputs(self, lineage: list[Recipe]) -> list[str] | None:
        source = self.source(lineage)
        return [source, *(["evaluation"] if lineage[0].has_thresholds else [])] if source else None

    def source_node(self, graph: Nodes) -> Node:
        return graph.node(self.source(graph.resolved.lineage) or "")

    def export_node(
        self,
        graph: Nodes,
        build: Build,
        inputs: dict[str, Any] | None = None,
        settings: dict[str, Any] | None = None,
    ) -> Node:
        """`inputs` are those besides its source. Thresholds are in no fingerprint."""
        recipe, source = graph.resolved.recipe, self.source_node(graph)
        node = self.new_node(graph, build, {source.asset: source} | (inputs or {}), settings)
        if not recipe.has_thresholds:
            return node
        scored = graph.node("evaluation")

        def gate(result: Callable[[Node], Result]) -> None:
            verdicts = scores.verdicts(recipe.evaluations, result(scored).metrics["results"])
            if reasons := [verdict.reason for verdict in verdicts if not verdict.passed]:
                raise UserError(
                    f"{node.label} is held back by its thresholds ({'; '.join(reasons)}). "
                    "Train a better model, or change them under `evaluation`."
                )

        return replace(node, waits_for=[scored], gate=gate)

    def summary(self, graph: Nodes, result: Result, built: bool) -> str | None:
        resolved = graph.resolved
        return f"{graph.node(self.name).label} is in {output_path(resolved.store, resolved.name, self.name)}"
