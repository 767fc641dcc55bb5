"""Follows a recipe's source files: partitions first, then the training set, then if asked the model."""

import json
import os
import time
from contextlib import suppress
from typing import Any

import dagster as dg
import psutil

from lm_assets.data.readers.source_file import SourceFile
from lm_assets.defs.catalogue import Catalogue, identifier
from lm_assets.defs.reporting import DATA_VERSION, add_partitions, latest_tags, sync_partitions
from lm_assets.engine.graph import Graph
from lm_assets.engine.node import Node, with_upstream
from lm_assets.errors import UserError
from lm_assets.store.hashing import hash_value

QUIET_SECONDS = 10
_RECIPE = "lm_assets/recipe"


def files_sensor(catalogue: Catalogue) -> dg.SensorDefinition:
    # The sweep's own sensor builds the data, and each variant's would only start a run to find it there.
    idle = catalogue.sweep and not catalogue.loaded.recipe.retrain

    @dg.sensor(
        name=f"{identifier(catalogue.name)}_follow_files",
        description="Rebuilds the data assets when source files appear, change or go.",
        asset_selection=[spec.key for spec in catalogue.specs.values()],
        minimum_interval_seconds=10,
        default_status=dg.DefaultSensorStatus["STOPPED" if idle else "RUNNING"],
    )
    def follow_files(context: dg.SensorEvaluationContext) -> dg.RunRequest | dg.SkipReason:
        # A tick reorders partitions, which would change the range of a backfill that has yet to read it.
        unfinished = [dg.DagsterRunStatus[name] for name in ("QUEUED", "NOT_STARTED", "STARTING")]
        if context.instance.get_runs_count(
            dg.RunsFilter(statuses=unfinished, tags={_RECIPE: catalogue.name})
        ):
            return dg.SkipReason("Waiting for the last request to start.")
        try:
            tick = _Tick(catalogue, catalogue.graph(), context.instance, json.loads(context.cursor or "{}"))
            outcome = tick.decide()
        except UserError as error:
            return dg.SkipReason(str(error))
        context.update_cursor(json.dumps({"requests": tick.requests, "asked": tick.asked}))
        return outcome

    return follow_files


class _Tick:
    def __init__(
        self, catalogue: Catalogue, graph: Graph, instance: dg.DagsterInstance, cursor: dict[str, Any]
    ) -> None:
        self.catalogue, self.graph, self.instance = catalogue, graph, instance
        self.requests: int = cursor.get("requests", 0)
        # What was requested and is not yet built. A bad file stays here until it changes, so is tried once.
        self.asked: dict[str, str] = cursor.get("asked", {})

    def decide(self) -> dg.RunRequest | dg.SkipReason:
        graph = self.graph
        quiet = {file.partition: file for file in graph.resolved.sources if _is_quiet(file)}
        shards = [graph.file_node(self.catalogue.partitioned[-1], file) for file in quiet.values()]
        graph.store.save_file_hashes()
        behind = self._behind(shards)
        due = [node for node in behind if self.asked.get(node.label) != _version(node)]
        writing = _open_for_writing() if due else set()
        due = [node for node in due if os.path.realpath(quiet[node.partition].path) not in writing]
        known = set(self.instance.get_dynamic_partitions(self.catalogue.partitions_name))
        ready = known | {node.partition for node in {*shards} - {*behind} | {*due}}
        sync_partitions(
            self.instance,
            self.catalogue,
            [f.partition for f in graph.resolved.sources if f.partition in ready],
        )
        if due:
            return self._backfill(due)
        if behind or len(quiet) < len(graph.resolved.sources):
            return dg.SkipReason("Waiting for files that are being written, are being built, or have failed.")

        for asset in ["training_set", *([graph.recipe.result_asset] if graph.recipe.retrain else [])]:
            for node in self._behind([graph.node(asset)]):
                if self.asked.get(node.label) == _version(node):
                    return dg.SkipReason(f"{node.label} is being built, or has failed.")
                return self._request([node], [asset], {})
        return dg.SkipReason("Up to date.")

    def _behind(self, nodes: list[Node]) -> list[Node]:
        """Those that the store lacks, or that Dagster knows at another version."""
        if not nodes:
            return []
        known = latest_tags(
            self.instance, self.catalogue.key(nodes[0].asset), {node.partition for node in nodes}
        )
        behind = []
        for node in nodes:
            current = known.get(node.partition, {}).get(DATA_VERSION) == _version(node)
            if current and node.stored():
                self.asked.pop(node.label, None)
            else:
                behind.append(node)
        return behind

    def _backfill(self, nodes: list[Node]) -> dg.RunRequest:
        # A single run takes a range of partitions, so these are moved to the end, side by side.
        keys, name = [node.partition for node in nodes], self.catalogue.partitions_name
        if list(self.instance.get_dynamic_partitions(name)[-len(keys) :]) != keys:
            for key in keys:
                self.instance.delete_dynamic_partition(name, key)
            add_partitions(self.instance, name, keys)
        tags = {"dagster/asset_partition_range_start": keys[0], "dagster/asset_partition_range_end": keys[-1]}
        return self._request(nodes, self.catalogue.partitioned, tags)

    def _request(self, nodes: list[Node], assets: list[str], tags: dict[str, str]) -> dg.RunRequest:
        self.requests += 1
        self.asked |= {node.label: _version(node) for node in nodes}
        run_key = f"{self.requests}-{hash_value([_version(node) for node in nodes])}"
        return dg.RunRequest(
            run_key,
            tags=tags | {_RECIPE: self.graph.name},
            asset_selection=[self.catalogue.key(asset) for asset in assets],
        )


def _version(node: Node) -> str:
    """A model's fingerprint is pending while the data of the recipe that it starts from is not built."""
    if not node.pending:
        return node.fingerprint
    return hash_value([[need.settings, need.pending or need.fingerprint] for need in with_upstream([node])])


def _is_quiet(file: SourceFile) -> bool:
    if file.stored:  # An object appears whole.
        return True
    try:
        return abs(time.time() - file.path.stat().st_ctime) > QUIET_SECONDS
    except OSError:
        return False


def _open_for_writing() -> set[str]:
    paths: set[str] = set()
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            paths.update(file.path for file in process.open_files() if getattr(file, "mode", "r") != "r")
    return paths
