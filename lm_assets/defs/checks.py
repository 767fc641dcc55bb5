"""Asset checks. Each kind of asset defines its checks, and whether a failure warns or blocks."""

from collections.abc import Iterator
from typing import Any

import dagster as dg

from lm_assets.defs.catalogue import Catalogue, asset_key, identifier, kind_of
from lm_assets.defs.console import plain_failures
from lm_assets.defs.internals import TargetData
from lm_assets.defs.metadata import rounded
from lm_assets.defs.skipping import outlasts_thresholds
from lm_assets.engine.graph import Graph
from lm_assets.errors import UserError
from lm_assets.store.result import Result

_GONE = "The recipe no longer has this check, and a reload of the definitions removes it"


def recipe_checks(catalogue: Catalogue) -> list[dg.AssetChecksDefinition]:
    return [_checks(catalogue, asset) for asset, entry in catalogue.assets.items() if entry.checks]


def report_checks(instance: dg.DagsterInstance, run_id: str, graph: Graph, result: Result) -> None:
    """Reports an upstream asset's checks against its latest materialization, the only one the UI shows."""
    key, outcomes = asset_key(graph.name, result.manifest["asset"]), _outcomes(graph, result)
    if outcomes and (target := _latest_materialization(instance, key)):
        checks = [dg.AssetCheckKey(key, name) for name in outcomes]
        records = instance.event_log_storage.get_latest_asset_check_execution_by_key(checks)
        for check in checks:
            new = dg.AssetCheckEvaluation(key, target_materialization_data=target, **outcomes[check.name])
            if record := records.get(check):
                planned = record.status.value == "PLANNED"
                if record.run_id == run_id if planned else _comparable(record.evaluation) == _comparable(new):
                    continue  # This run has a step for it, or it is recorded already.
            instance.report_runless_asset_event(new)


def _latest_materialization(instance: dg.DagsterInstance, key: dg.AssetKey) -> TargetData | None:
    for latest in instance.fetch_materializations(key, limit=1).records:
        return TargetData(storage_id=latest.storage_id, run_id=latest.run_id, timestamp=latest.timestamp)
    return None


def _comparable(evaluation: Any) -> tuple[Any, ...]:
    return evaluation.target_materialization_data, evaluation.passed, evaluation.description


def _outcomes(graph: Graph, result: Result) -> dict[str, dict[str, Any]]:
    """The arguments of each check's result."""
    kind = graph.kinds[result.manifest["asset"]]
    return {
        outcome.check: {
            "check_name": outcome.check,
            "passed": outcome.passed,
            "severity": dg.AssetCheckSeverity.ERROR if kind.checks_block else dg.AssetCheckSeverity.WARN,
            "description": outcome.reason,
            "metadata": {name: rounded(value) for name, value in outcome.figures.items()},
        }
        for outcome in kind.check_results(graph.recipe, result.metrics)
    }


def _checks(catalogue: Catalogue, asset: str) -> dg.AssetChecksDefinition:
    key = catalogue.key(asset)
    specs = [
        dg.AssetCheckSpec(name, asset=key, description=text, blocking=kind_of(asset).checks_block)
        for name, text in catalogue.assets[asset].checks.items()
    ]

    @dg.multi_asset_check(name=f"{identifier(catalogue.name)}_{asset}_checks", specs=specs, can_subset=True)
    def checks(context: dg.AssetCheckExecutionContext) -> Iterator[Any]:
        with plain_failures():
            graph = catalogue.graph()
            if not (result := graph.node(asset).stored()):
                raise UserError(f"Its inputs have changed since {asset} was built; materialize it again.")
        outcomes = _outcomes(graph, result)
        for spec in (spec for spec in specs if spec.key in context.selected_asset_check_keys):
            outcome = outcomes.get(spec.name, {"check_name": spec.name, "passed": True, "description": _GONE})
            if outcome["description"]:
                (context.log.info if outcome["passed"] else context.log.error)(f"{outcome['description']}.")
            if spec.blocking and outlasts_thresholds(context.run, catalogue):
                # Dagster makes these two of a result, but takes `blocking` from the spec.
                yield dg.Output(None, spec.get_python_identifier())
                target = _latest_materialization(context.instance, key)
                yield dg.AssetCheckEvaluation(
                    key, target_materialization_data=target, blocking=False, **outcome
                )
            else:
                yield dg.AssetCheckResult(asset_key=key, **outcome)

    return checks
