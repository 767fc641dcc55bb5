"""A recipe's partitions. A run holds a range of them, so they stay in place while any run needs one."""

from datetime import UTC, datetime, timedelta
from itertools import dropwhile, takewhile

import dagster as dg
from sqlalchemy.exc import IntegrityError
from tenacity import Retrying, retry_if_exception_type, stop_after_attempt

from lm_assets.defs.catalogue import Catalogue
from lm_assets.defs.internals import backfill_selections

_START, _END = "dagster/asset_partition_range_start", "dagster/asset_partition_range_end"
# A run that was killed stays "started" for ever.
_STARTED_FOR = timedelta(hours=6)


def sync_partitions(instance: dg.DagsterInstance, catalogue: Catalogue, keys: list[str]) -> None:
    known = set(instance.get_dynamic_partitions(catalogue.partitions_name))
    if (gone := known.difference(keys)) and not in_use(instance, catalogue):
        for key in gone:
            instance.delete_dynamic_partition(catalogue.partitions_name, key)
    if new := [key for key in keys if key not in known]:
        add_partitions(instance, catalogue.partitions_name, new)


def add_partitions(instance: dg.DagsterInstance, name: str, keys: list[str]) -> None:
    # Another run can add a key between Dagster's check and its insert. That can happen once for each key.
    retrying = Retrying(stop=stop_after_attempt(len(keys) + 1), retry=retry_if_exception_type(IntegrityError))
    retrying(instance.add_dynamic_partitions, name, keys)


def as_range(instance: dg.DagsterInstance, catalogue: Catalogue, keys: set[str]) -> list[str]:
    """Makes the keys contiguous for one run to take. If they are in use, returns only their first range."""
    name = catalogue.partitions_name
    order = list(instance.get_dynamic_partitions(name))
    contiguous = list(takewhile(keys.__contains__, dropwhile(lambda key: key not in keys, order)))
    if len(contiguous) == len(keys) or in_use(instance, catalogue):
        return contiguous
    moved = [key for key in order if key in keys]
    for key in moved:
        instance.delete_dynamic_partition(name, key)
    add_partitions(instance, name, moved)
    return moved


def range_tags(keys: list[str]) -> dict[str, str]:
    return {_START: keys[0], _END: keys[-1]}


def in_use(instance: dg.DagsterInstance, catalogue: Catalogue) -> bool:
    """Whether a backfill or a run that holds some of the partitions is still to end."""
    assets, status = set(map(catalogue.key, catalogue.partitioned)), dg.DagsterRunStatus
    filters = [
        dg.RunsFilter(statuses=[status.QUEUED, status.NOT_STARTED, status.STARTING]),
        dg.RunsFilter(statuses=[status.STARTED], updated_after=datetime.now(UTC) - _STARTED_FOR),
    ]
    runs = [run for wanted in filters for run in instance.get_runs(wanted) if _START in run.tags]
    selections = backfill_selections(instance) + [run.asset_selection for run in runs]
    return any(assets.intersection(selection or assets) for selection in selections)
