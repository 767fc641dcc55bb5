"""Tells Dagster what the store holds, with the provenance that makes it show as fresh."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import groupby

import dagster as dg
from sqlalchemy.exc import IntegrityError

from lm_assets.defs.catalogue import Catalogue
from lm_assets.defs.checks import outcomes
from lm_assets.defs.metadata import describe
from lm_assets.engine.builder import Builder
from lm_assets.engine.graph import Graph
from lm_assets.engine.node import Node
from lm_assets.errors import UserError

DATA_VERSION = "dagster/data_version"
_CODE_VERSION = "dagster/code_version"


def sync_partitions(instance: dg.DagsterInstance, catalogue: Catalogue, keys: list[str]) -> None:
    known = set(instance.get_dynamic_partitions(catalogue.partitions_name))
    for gone in known.difference(keys):
        instance.delete_dynamic_partition(catalogue.partitions_name, gone)
    if new := [key for key in keys if key not in known]:
        add_partitions(instance, catalogue.partitions_name, new)


def add_partitions(instance: dg.DagsterInstance, name: str, keys: list[str]) -> None:
    # Dagster looks, then inserts, and another run can add a key in between. Each clash settles a key.
    for _ in keys:
        with suppress(IntegrityError):
            instance.add_dynamic_partitions(name, keys)
            return
    instance.add_dynamic_partitions(name, keys)


def latest_tags(
    instance: dg.DagsterInstance, key: dg.AssetKey, partitions: Collection[str]
) -> dict[str, dict[str, str]]:
    """The tags of each partition's latest materialization. An unpartitioned asset's partition is ""."""
    tags: dict[str, dict[str, str]] = {}
    missing = (
        set(partitions) if "" in partitions else set(partitions) & instance.get_materialized_partitions(key)
    )
    cursor = None
    while missing:
        wanted = dg.AssetRecordsFilter(
            key, asset_partitions=None if "" in missing else sorted(missing)[:10_000]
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
    instance: dg.DagsterInstance,
    graph: Graph,
    builder: Builder,
    always: Collection[Node] = (),
    skip: Node | None = None,
) -> Iterator[dg.AssetMaterialization]:
    """Each event must be stored before the next is asked for, since provenance points at earlier events."""
    for owner in graph.with_upstream():
        catalogue = Catalogue(owner)
        order = list(catalogue.specs)
        nodes = [n for n in builder.results if n.recipe == owner.name and n is not skip and not n.hidden]
        for asset, group in groupby(
            sorted(nodes, key=lambda node: order.index(node.asset)), lambda node: node.asset
        ):
            same_asset, spec = list(group), catalogue.specs[asset]
            if asset == catalogue.partitioned[0]:
                sync_partitions(instance, catalogue, [file.partition for file in owner.resolved.sources])
            known = latest_tags(instance, spec.key, {node.partition for node in same_asset})
            provenance = _provenance(instance, spec)
            for node in same_asset:
                tags = provenance | {DATA_VERSION: node.fingerprint}
                for need in node.needs if node.partition else ():
                    tags[_input_version(catalogue.key(need.asset))] = need.fingerprint
                if (
                    node in always
                    or node in builder.built
                    or _outdated(known.get(node.partition, {}), tags, node)
                ):
                    result = builder.results[node]
                    metadata = describe(owner, result, node in builder.built)
                    yield dg.AssetMaterialization(spec.key, None, metadata, node.partition or None, tags)
                    for outcome in outcomes(owner, result):
                        instance.report_runless_asset_event(
                            dg.AssetCheckEvaluation(asset_key=spec.key, **outcome)
                        )


def refresh(instance: dg.DagsterInstance, graph: Graph, changed: Node) -> Iterator[dg.AssetMaterialization]:
    """Dagster takes all that follows a new result for stale. This reports again what has stayed the same."""
    catalogue = Catalogue(graph)
    for asset in (name for name, inputs in graph.layout.items() if changed.asset in inputs):
        spec = catalogue.specs[asset]
        if not (known := latest_tags(instance, spec.key, {""}).get("")):
            continue
        with suppress(UserError):  # Its own run says what is wrong.
            node = graph.node(asset)
            if (result := node.stored()) and known.get(DATA_VERSION) == node.fingerprint:
                tags = _provenance(instance, spec) | {DATA_VERSION: node.fingerprint}
                if _outdated(known, tags, node):
                    yield dg.AssetMaterialization(spec.key, None, describe(graph, result, False), None, tags)


def _input_version(key: dg.AssetKey) -> str:
    return f"dagster/input_data_version/{key.to_user_string()}"


def _provenance(instance: dg.DagsterInstance, spec: dg.AssetSpec) -> dict[str, str]:
    tags = {_CODE_VERSION: spec.code_version or "", "dagster/data_version_is_user_provided": "true"}
    for dep in spec.deps:
        version, pointer = "INITIAL", "NULL"
        for record in instance.fetch_materializations(dep.asset_key, limit=1).records:
            assert record.asset_materialization
            version = (record.asset_materialization.tags or {}).get(DATA_VERSION, version)
            pointer = str(record.storage_id)
        tags[_input_version(dep.asset_key)] = version
        tags[f"dagster/input_event_pointer/{dep.asset_key.to_user_string()}"] = pointer
    return tags


def _outdated(known: dict[str, str], tags: dict[str, str], node: Node) -> bool:
    """Dagster judges a partitioned input by where its events stand, and any other by its version."""
    gathers_files = not node.partition and any(need.partition for need in node.needs)
    by_position = "dagster/input_event_pointer/" if gathers_files else "dagster/input_data_version/"
    compared = [key for key in tags if key in (DATA_VERSION, _CODE_VERSION) or key.startswith(by_position)]
    return any(known.get(key) != tags[key] for key in compared)
