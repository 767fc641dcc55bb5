"""Asset checks. Each kind of asset says what its own are, and whether they warn or block what follows."""

from collections.abc import Iterator
from typing import Any

import dagster as dg

from lm_assets.defs.catalogue import Catalogue, identifier
from lm_assets.defs.console import plain_failures
from lm_assets.engine.graph import Graph
from lm_assets.errors import UserError
from lm_assets.store.result import Result


def outcomes(graph: Graph, result: Result) -> Iterator[dict[str, Any]]:
    """The arguments of each check's result."""
    kind = graph.kinds[result.manifest["asset"]]
    for verdict in kind.verdicts(graph.recipe, result.metrics):
        yield {
            "check_name": verdict.check,
            "passed": verdict.passed,
            "severity": dg.AssetCheckSeverity.ERROR if kind.checks_block else dg.AssetCheckSeverity.WARN,
            "description": verdict.reason,
            "metadata": dict(verdict.figures),
        }


def recipe_checks(catalogue: Catalogue) -> list[dg.AssetChecksDefinition]:
    graph = catalogue.loaded
    return [_checks(catalogue, asset) for asset in graph.layout if graph.kinds[asset].checks(graph.recipe)]


def _checks(catalogue: Catalogue, asset: str) -> dg.AssetChecksDefinition:
    key, kind = catalogue.key(asset), catalogue.loaded.kinds[asset]
    specs = [
        dg.AssetCheckSpec(name, asset=key, description=text, blocking=kind.checks_block)
        for name, text in kind.checks(catalogue.loaded.recipe).items()
    ]

    @dg.multi_asset_check(name=f"{identifier(catalogue.name)}_{asset}_checks", specs=specs, can_subset=True)
    def checks(context: dg.AssetCheckExecutionContext) -> Iterator[dg.AssetCheckResult]:
        with plain_failures():
            graph = catalogue.graph()
            if not (result := graph.node(asset).stored()):
                raise UserError(f"Its inputs have changed since {asset} was built; materialize it again.")
        selected = {check.name for check in context.selected_asset_check_keys}
        for outcome in outcomes(graph, result):
            if outcome["check_name"] in selected:
                if outcome["description"]:
                    (context.log.info if outcome["passed"] else context.log.error)(
                        f"{outcome['description']}."
                    )
                yield dg.AssetCheckResult(asset_key=key, **outcome)

    return checks
