"""A backfill that ended before it learned what its runs skipped."""

import dagster as dg
import pytest
from dagster._core.definitions.assets.graph.asset_graph_subset import AssetGraphSubset
from dagster._core.execution.asset_backfill import AssetBackfillData
from dagster._core.execution.backfill import BulkActionStatus, PartitionBackfill

from lm_assets.defs.skipping import settle_backfills


def subset(*names):
    return AssetGraphSubset(non_partitioned_asset_keys=set(map(dg.AssetKey.from_user_string, names)))


@pytest.mark.parametrize(("failed", "status"), [([], "COMPLETED_SUCCESS"), (["b"], "COMPLETED_FAILED")])
def test_what_was_skipped_does_not_count_as_failed_and_the_rest_does(failed, status):
    data = AssetBackfillData.empty(subset("a/gguf_model", "b"), 1.0, None)
    data = data._replace(failed_and_downstream_subset=subset("a/gguf_model", *failed))
    ended = PartitionBackfill(
        "x", BulkActionStatus.COMPLETED_FAILED, False, {}, 1.0, asset_backfill_data=data
    )
    tags = {"dagster/backfill": "x", "lm_assets/skipped/a/gguf_model": "true"}
    with dg.instance_for_test() as instance:
        instance.add_backfill(ended)
        instance.add_run(dg.DagsterRun("job", tags=tags))
        settle_backfills(instance)
        settled = instance.get_backfill("x")
    assert settled.status.value == status
    assert settled.asset_backfill_data.failed_and_downstream_subset == subset(*failed)
