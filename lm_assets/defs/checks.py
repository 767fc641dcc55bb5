"""Asset checks. Those on the training set warn, and those on the evaluation block what follows."""

from collections.abc import Iterator
from typing import Any

import dagster as dg

from lm_assets.defs.catalogue import Catalogue, identifier
from lm_assets.defs.console import plain_failures
from lm_assets.errors import UserError
from lm_assets.evaluation import scores
from lm_assets.store.result import Result

_TRUNCATED_SHARE = 0.05
_CHECKS = {
    "rejected_share": "No row was rejected. `lm-assets inspect RECIPE --removed` lists any that were.",
    "truncated_share": f"At most {_TRUNCATED_SHARE:.0%} of rows were cut or dropped at `data.max_length`.",
    "duplicates": "No training row repeats another. `data.deduplicate` removes them.",
    "validation_overlap": "No validation row is also a training row. `data.deduplicate` removes such rows.",
    "no_target": "Every row has a token to train on within `data.max_length`.",
}


def verdicts(metrics: dict[str, Any]) -> Iterator[dict[str, Any]]:
    removed = metrics["rows_removed"]
    counts = {
        "rejected_share": metrics["rows_rejected"],
        "truncated_share": metrics["rows_truncated"] + removed["overlong"],
        "duplicates": metrics["duplicates_kept"],
        "validation_overlap": metrics["validation_overlap"],
        "no_target": removed["no_target"],
    }
    for name, count in counts.items():
        share = count / metrics["rows_read"]
        yield {
            "check_name": name,
            "passed": share <= (_TRUNCATED_SHARE if name == "truncated_share" else 0),
            "severity": dg.AssetCheckSeverity.WARN,
            "metadata": {"rows": dg.MetadataValue.int(count), "share": dg.MetadataValue.float(share)},
        }


def data_checks(catalogue: Catalogue) -> dg.AssetChecksDefinition:
    key = catalogue.key("training_set")
    specs = [dg.AssetCheckSpec(name, asset=key, description=text) for name, text in _CHECKS.items()]

    @dg.multi_asset_check(name=f"{identifier(catalogue.name)}_data_checks", specs=specs, can_subset=True)
    def checks(context: dg.AssetCheckExecutionContext) -> Iterator[dg.AssetCheckResult]:
        result = _current(catalogue, "training_set")
        selected = {check.name for check in context.selected_asset_check_keys}
        for verdict in verdicts(result.metrics):
            if verdict["check_name"] in selected:
                yield dg.AssetCheckResult(asset_key=key, **verdict)

    return checks


def threshold_checks(catalogue: Catalogue) -> dg.AssetChecksDefinition:
    key, entries = catalogue.key("evaluation"), catalogue.lineage[0].evaluation
    names = [name for entry in entries for name in scores.check_names(entry).values()]
    specs = [dg.AssetCheckSpec(name, asset=key, blocking=True) for name in names]

    @dg.multi_asset_check(name=f"{identifier(catalogue.name)}_thresholds", specs=specs, can_subset=True)
    def checks(context: dg.AssetCheckExecutionContext) -> Iterator[dg.AssetCheckResult]:
        results = _current(catalogue, "evaluation").metrics["results"]
        selected = {check.name for check in context.selected_asset_check_keys}
        for name, passed, reason in scores.verdicts(entries, results):
            if name in selected:
                (context.log.info if passed else context.log.error)(f"{reason}.")
                yield dg.AssetCheckResult(asset_key=key, check_name=name, passed=passed, description=reason)

    return checks


def _current(catalogue: Catalogue, asset: str) -> Result:
    with plain_failures():
        graph = catalogue.graph()
        if result := graph.store.find(asset, graph.node(asset).fingerprint):
            return result
        raise UserError(f"Its inputs have changed since {asset} was built; materialize it again.")
