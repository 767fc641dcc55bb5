"""Tells Dagster what the store holds, with the provenance that makes it show as fresh."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

import dagster as dg

from lm_assets.defs.catalogue import Catalogue
from lm_assets.defs.checks import report_checks
from lm_assets.defs.metadata import describe
from lm_assets.defs.partitions import sync_partitions
from lm_assets.defs.staleness import CODE_VERSION, code_version, record_version
from lm_assets.engine.builder import Builder
from lm_assets.engine.graph import Graph
from lm_assets.engine.node import Node
from lm_assets.errors import UserError

DATA_VERSION = "dagster/data_version"


def failed_runs(instance: dg.DagsterInstance, key: dg.AssetKey, partitioned: bool) -> dict[str, str]:
    """Each partition that the UI shows as failed, with its run. An unpartitioned asset's partition is ""."""
    storage = instance.event_log_storage
    if partitioned:
        attempts = storage.get_latest_asset_partition_materialization_attempts_without_materializations(key)
        runs = {partition: run_id for partition, (run_id, _) in attempts.items()}
    else:
        planned = storage.get_latest_planned_materialization_info(key)
        made = [record.storage_id for record in instance.fetch_materializations(key, limit=1).records]
        runs = {"": planned.run_id} if planned and planned.storage_id > max(made, default=0) else {}
    if not runs:
        return {}
    failures = dg.RunsFilter([*{*runs.values()}], statuses=[dg.DagsterRunStatus.FAILURE])
    failed = set(instance.get_run_ids(failures))
    return {partition: run_id for partition, run_id in runs.items() if run_id in failed}


def latest_tags(
    instance: dg.DagsterInstance, key: dg.AssetKey, partitions: Collection[str]
) -> dict[str, dict[str, str]]:
    """The tags of each partition's latest materialization, unless a run has failed to replace it."""
    tags: dict[str, dict[str, str]] = {}
    partitioned, missing = "" not in partitions, set(partitions)
    if partitioned:
        missing &= instance.get_materialized_partitions(key)
    missing -= failed_runs(instance, key, partitioned).keys()
    cursor = None
    while missing:
        wanted = dg.AssetRecordsFilter(
            key, asset_partitions=sorted(missing)[:10_000] if partitioned else None
        )
        page = instance.fetch_materializations(wanted, limit=min(len(missing), 1000), cursor=cursor)
        for record in page.records:
            assert record.asset_materialization
            tags.setdefault(record.partition_key or "", dict(record.asset_materialization.tags or {}))
        missing -= tags.keys()
        if not page.has_more:
            break
        cursor = page.cursor
    return tags


def report(
    context: Any, graph: Graph, builder: Builder, always: Collection[Node] = (), skip: Node | None = None
) -> Iterator[dg.AssetMaterialization]:
    """Each event must be stored before the next is asked for, since provenance points at earlier events."""
    instance, alone = context.instance, all(node.recipe == graph.name for node in builder.results)
    for owner in [graph] if alone else graph.with_upstream():
        catalogue = Catalogue.of(owner)
        nodes = [n for n in builder.results if n.recipe == owner.name and n is not skip and not n.hidden]
        for asset, spec in catalogue.specs.items():
            if not (same_asset := [node for node in nodes if node.asset == asset]):
                continue
            if asset == catalogue.partitioned[0]:
                sync_partitions(instance, catalogue, [file.partition for file in owner.resolved.sources])
            known = latest_tags(instance, spec.key, {node.partition for node in same_asset})
            provenance = _provenance(instance, spec, record_version(owner, asset))
            for node in same_asset:
                tags, result = provenance | {DATA_VERSION: node.fingerprint}, builder.results[node]
                for need in node.needs if node.partition else ():
                    tags[_input_version(catalogue.key(need.asset))] = need.fingerprint
                gathers_files = not node.partition and any(need.partition for need in node.needs)
                outdated = _outdated(known.get(node.partition, {}), tags, gathers_files)
                if outdated or node in always or node in builder.built:
                    metadata = describe(owner, result, node in builder.built)
                    yield dg.AssetMaterialization(spec.key, None, metadata, node.partition or None, tags)
                report_checks(instance, context.run.run_id, owner, result)


def refresh(context: Any, graph: Graph, asset: str) -> Iterator[dg.AssetMaterialization]:
    """Reports again each downstream asset that shows as stale although its result has not changed."""
    instance, catalogue, current = context.instance, Catalogue.of(graph), {asset}
    for name, inputs in graph.layout.items():
        spec = catalogue.specs[name]
        if current.isdisjoint(inputs) or spec.partitions_def:
            continue
        if not (known := latest_tags(instance, spec.key, {""}).get("")):
            continue
        tags = _provenance(instance, spec, code_version(graph, name))
        tags[DATA_VERSION] = known.get(DATA_VERSION, "")
        if not _outdated(known, tags, not set(inputs).isdisjoint(catalogue.partitioned)):
            current.add(name)
            continue
        with suppress(UserError):  # The asset's run says what is wrong.
            if (result := graph.node(name).stored()) and result.fingerprint == tags[DATA_VERSION]:
                current.add(name)
                record_version(graph, name)
                yield dg.AssetMaterialization(spec.key, None, describe(graph, result, False), None, tags)
                report_checks(instance, context.run.run_id, graph, result)


def predates_input(instance: dg.DagsterInstance, tags: dict[str, str], key: dg.AssetKey) -> bool:
    """Whether a partition of the input `key` was materialized after the materialization with these tags."""
    pointer = tags.get(_input_pointer(key), "")
    latest = instance.fetch_materializations(key, limit=1).records
    return pointer.isdigit() and any(record.storage_id > int(pointer) for record in latest)


def _input_pointer(key: dg.AssetKey) -> str:
    return f"dagster/input_event_pointer/{key.to_user_string()}"


def _input_version(key: dg.AssetKey) -> str:
    return f"dagster/input_data_version/{key.to_user_string()}"


def _provenance(instance: dg.DagsterInstance, spec: dg.AssetSpec, code: str) -> dict[str, str]:
    tags = {CODE_VERSION: code, "dagster/data_version_is_user_provided": "true"}
    for dep in spec.deps:
        version, pointer = "INITIAL", "NULL"
        for record in instance.fetch_materializations(dep.asset_key, limit=1).records:
            assert record.asset_materialization
            version = (record.asset_materialization.tags or {}).get(DATA_VERSION, version)
            pointer = str(record.storage_id)
        tags[_input_version(dep.asset_key)] = version
        tags[_input_pointer(dep.asset_key)] = pointer
    return tags


def _outdated(known: dict[str, str], tags: dict[str, str], gathers_files: bool) -> bool:
    """Dagster judges a partitioned input by where its events stand, and any other by its version."""
    by_position = "dagster/input_event_pointer/" if gathers_files else "dagster/input_data_version/"
    compared = (DATA_VERSION, CODE_VERSION, by_position)
    return any(known.get(key) != tags.get(key) for key in known | tags if key.startswith(compared))
