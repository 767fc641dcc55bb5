"""Follows a recipe's source files: partitions first, then the training set, then if asked the model."""

import json
import os
import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Any

import dagster as dg
import psutil

from lm_assets.data.readers.source_file import SourceFile
from lm_assets.defs.catalogue import Catalogue, identifier
from lm_assets.defs.partitions import as_range, range_tags, sync_partitions
from lm_assets.defs.reporting import DATA_VERSION, failed_runs, latest_tags
from lm_assets.engine.graph import Graph
from lm_assets.engine.node import Node, with_upstream
from lm_assets.errors import UserError
from lm_assets.progress import printable
from lm_assets.store.hashing import hash_value

QUIET_SECONDS = 10
_RECIPE = "lm_assets/recipe"
_NAMED = 5
_FAILED, _BUILT, _WRITTEN = "Failed", "Being built", "Being written"
_UNANSWERED = "Materialize it yourself, since the sensor never asks a teacher or a judge"


def files_sensor(catalogue: Catalogue) -> dg.SensorDefinition:
    # The sensor of the sweep builds the data, and each variant's would only start a run to find it there.
    idle = catalogue.sweep and not catalogue.retrain

    @dg.sensor(
        name=f"{identifier(catalogue.name)}_follow_files",
        description="Rebuilds the data assets when source files appear, change or go.",
        asset_selection=[spec.key for spec in catalogue.specs.values()],
        minimum_interval_seconds=10,
        default_status=dg.DefaultSensorStatus["STOPPED" if idle else "RUNNING"],
    )
    def follow_files(context: dg.SensorEvaluationContext) -> dg.RunRequest | dg.SkipReason:
        cursor = json.loads(context.cursor or "{}")
        try:
            tick = _Tick(catalogue, catalogue.graph(), context.instance, cursor)
            outcome = tick.decide()
        except UserError as error:  # A run may have failed for this alone, and deserves another try.
            context.update_cursor(json.dumps(cursor | {"asked": {}}))
            return dg.SkipReason(printable(str(error)))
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
        failed: dict[str, str] = {}
        for asset in self.catalogue.partitioned:
            failed |= failed_runs(self.instance, self.catalogue.key(asset), True)
        behind = self._behind(shards, failed)
        costly = {node for node in behind if _sends_requests(node)}
        due = [node for node in behind if node not in costly and self.asked.get(node.label) != _version(node)]
        writing = _open_for_writing() if due else set()
        due = [node for node in due if os.path.realpath(quiet[node.partition].path) not in writing]
        known = set(self.instance.get_dynamic_partitions(self.catalogue.partitions_name))
        ready = known | {node.partition for node in {*shards} - {*behind} | {*due}}
        partitions = [file.partition for file in graph.resolved.sources if file.partition in ready]
        sync_partitions(self.instance, self.catalogue, partitions)
        if due:
            return self._backfill(due)
        states = {file.partition: _WRITTEN for file in graph.resolved.sources if file.partition not in quiet}
        for node in behind:
            tried = _FAILED if node.partition in failed else _BUILT
            states[node.partition] = tried if self.asked.get(node.label) == _version(node) else _WRITTEN
        states |= {node.partition: _UNANSWERED for node in costly}
        if states:
            return self._waiting(states, failed)

        for asset in ["training_set", *([graph.recipe.result_asset] if graph.recipe.retrain else [])]:
            for node in self._behind([graph.node(asset)]):
                if self.asked.get(node.label) == _version(node):
                    runs = failed_runs(self.instance, self.catalogue.key(asset), False).values()
                    state = _FAILED if runs else _BUILT
                    return dg.SkipReason("\n".join([f"{state}: {node.label}.", *self._errors(runs)]))
                if _sends_requests(node):
                    return dg.SkipReason(f"{_UNANSWERED}: {node.label}.")
                return self._request([node], [asset], {})
        return dg.SkipReason("Up to date.")

    def _waiting(self, states: dict[str, str], failed: dict[str, str]) -> dg.SkipReason:
        names, lines = {file.partition: file.name for file in self.graph.resolved.sources}, []
        for state in (_FAILED, _UNANSWERED, _BUILT, _WRITTEN):
            if files := [names[key] for key in states if states[key] == state]:
                more = f" and {len(files) - _NAMED:,} more" if files[_NAMED:] else ""
                lines.append(f"{state}: {', '.join(files[:_NAMED])}{more}.")
        errors = self._errors([failed[key] for key in states if states[key] == _FAILED])
        return dg.SkipReason(printable("\n".join([f"training_set waits. {' '.join(lines)}", *errors])))

    def _errors(self, runs: Iterable[str]) -> list[str]:
        return [
            data.user_failure_data.description
            for run in list(dict.fromkeys(runs))[:_NAMED]
            for event in self.instance.all_logs(run, dg.DagsterEventType.STEP_FAILURE)
            if (data := event.get_dagster_event().step_failure_data).user_failure_data
            and data.user_failure_data.description
        ]

    def _behind(self, nodes: list[Node], failed: Collection[str] = ()) -> list[Node]:
        """Those that the store lacks, or that Dagster knows at another version or as failed."""
        if not nodes:
            return []
        key = self.catalogue.key(nodes[0].asset)
        known = latest_tags(self.instance, key, {node.partition for node in nodes})
        behind = []
        for node in nodes:
            current = known.get(node.partition, {}).get(DATA_VERSION) == _version(node)
            if current and node.partition not in failed and node.stored():
                self.asked.pop(node.label, None)
            else:
                behind.append(node)
        return behind

    def _backfill(self, nodes: list[Node]) -> dg.RunRequest:
        by_key = {node.partition: node for node in nodes}
        keys = as_range(self.instance, self.catalogue, set(by_key))
        return self._request([by_key[key] for key in keys], self.catalogue.partitioned, range_tags(keys))

    def _request(self, nodes: list[Node], assets: list[str], tags: dict[str, str]) -> dg.RunRequest:
        self.requests += 1
        self.asked |= {node.label: _version(node) for node in nodes}
        run_key = f"{self.requests}-{hash_value([_version(node) for node in nodes])}"
        selection = list(map(self.catalogue.key, assets))
        return dg.RunRequest(run_key, tags=tags | {_RECIPE: self.graph.name}, asset_selection=selection)


def _version(node: Node) -> str:
    """A model's fingerprint is pending while the data of the recipe that it starts from is not built."""
    if not node.pending:
        return node.fingerprint
    return hash_value([[need.settings, need.pending or need.fingerprint] for need in with_upstream([node])])


def _sends_requests(node: Node) -> bool:
    return any(need.requests and not need.stored() for need in with_upstream([node]))


def _is_quiet(file: SourceFile) -> bool:
    if file.stored:  # An object in storage appears in one step.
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
