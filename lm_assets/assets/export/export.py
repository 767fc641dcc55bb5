"""What the exports share: the recipe's thresholds hold each of them back."""

from typing import Any

from lm_assets.engine.kind import AssetKind
from lm_assets.engine.node import Build, Metrics, Node, Nodes, ResultOf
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
        source = self.source_node(graph)
        scored = [graph.node("evaluation")] if graph.resolved.recipe.has_thresholds else []
        inputs = {source.asset: source} | (inputs or {})
        return self.new_node(graph, build, inputs, settings, waits_for=scored)

    def check(self, node: Node, result_of: ResultOf) -> None:
        if node.hidden or not (recipe := node.graph.resolved.recipe).has_thresholds:
            return
        results = result_of(node.graph.node("evaluation")).metrics["results"]
        checks = scores.threshold_checks(recipe.evaluations, results)
        if reasons := [check.reason for check in checks if not check.passed]:
            raise UserError(
                f"{node.label} is held back by its thresholds ({'; '.join(reasons)}). "
                "Train a better model, or change them under `evaluation`."
            )

    def summary(self, graph: Nodes, result: Result, built: bool) -> str | None:
        resolved = graph.resolved
        return f"{graph.node(self.name).label} is in {output_path(resolved.store, resolved.name, self.name)}"
