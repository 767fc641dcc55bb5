"""A recipe's partitions. A run holds a range of them, so they stay in place while any run needs one."""

from contextlib import suppress
from datetime import UTC, datetime, timedelta
from itertools import dropwhile, takewhile

import dagster as dg
from dagster._core.execution.backfill import BulkActionsFilter, BulkActionStatus
from sqlalchemy.exc import IntegrityError

from lm_assets.defs.catalogue import Catalogue

_START, _END = "dagster/asset_partition_range_start", "dagster/asset_partition_range_end"
# A run that was killed stays "started" for ever.
_STARTED_FOR = timedelta(hours=6)


def sync_partitions(instance: dg.DagsterInstance, catalogue: Catalogue, keys: list[str]) -> None:
    known = set(instance.get_dynamic_partitions(catalogue.partitions_name))
    if (gone := known.difference(keys)) and not _in_use(instance, catalogue):
        for key in gone:
            instance.delete_dynamic_partition(catalogue.partitions_name, key)
    if new := [key for key in keys if key not in known]:
        add_partitions(instance, catalogue.partitions_name, new)


def add_partitions(instance: dg.DagsterInstance, name: str, keys: list[str]) -> None:
    # Dagster looks, then inserts, and another run can add a key in between. Each clash settles a key.
    for _ in keys:
        with suppress(IntegrityError):
            instance.add_dynamic_partitions(name, keys)
            return
    instance.add_dynamic_partitions(name, keys)


def as_range(instance: dg.DagsterInstance, catalogue: Catalogue, keys: set[str]) -> list[str]:
    """The keys, moved side by side so that one run can take them. While none may move, the first stretch."""
    name = catalogue.partitions_name
    order = list(instance.get_dynamic_partitions(name))
    stretch = list(takewhile(keys.__contains__, dropwhile(lambda key: key not in keys, order)))
    if len(stretch) == len(keys) or _in_use(instance, catalogue):
        return stretch
    moved = [key for key in order if key in keys]
    for key in moved:
        instance.delete_dynamic_partition(name, key)
    add_partitions(instance, name, moved)
    return moved


def range_tags(keys: list[str]) -> dict[str, str]:
    return {_START: keys[0], _END: keys[-1]}


def _in_use(instance: dg.DagsterInstance, catalogue: Catalogue) -> bool:
    own, status = set(map(catalogue.key, catalogue.partitioned)), dg.DagsterRunStatus
    filters = [
        dg.RunsFilter(statuses=[status.QUEUED, status.NOT_STARTED, status.STARTING]),
        dg.RunsFilter(statuses=[status.STARTED], updated_after=datetime.now(UTC) - _STARTED_FOR),
    ]
    backfills = instance.get_backfills(BulkActionsFilter(statuses=[BulkActionStatus.REQUESTED]))
    runs = [run for wanted in filters for run in instance.get_runs(wanted) if _START in run.tags]
    selections = [backfill.asset_selection for backfill in backfills] + [run.asset_selection for run in runs]
    return any(own.intersection(selection or own) for selection in selections)
