"""Asset checks on the training set. They warn, and stop nothing."""

from collections.abc import Iterator
from typing import Any

import dagster as dg

from lm_assets.defs.catalogue import Catalogue, identifier
from lm_assets.defs.console import plain_failures
from lm_assets.errors import UserError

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
        with plain_failures():
            graph = catalogue.graph()
            result = graph.store.find("training_set", graph.node("training_set").fingerprint)
            if not result:
                raise UserError("The data has changed since training_set was built; materialize it again.")
        selected = {check.name for check in context.selected_asset_check_keys}
        for verdict in verdicts(result.metrics):
            if verdict["check_name"] in selected:
                yield dg.AssetCheckResult(asset_key=key, **verdict)

    return checks
