"""Follows a recipe's source files: partitions first, then the training set, then if asked the model."""

import os
import time
from collections.abc import Collection, Iterable
from contextlib import suppress

import dagster as dg
import psutil

from lm_assets.data.readers.source_file import SourceFile, partition_name
from lm_assets.defs.catalogue import Catalogue, identifier
from lm_assets.defs.partitions import as_range, in_use, range_tags, sync_partitions
from lm_assets.defs.reporting import DATA_VERSION, failed_runs, latest_tags, predates_input
from lm_assets.defs.requested import TRIES, Requested
from lm_assets.defs.run_health import RunState, end_killed_runs
from lm_assets.defs.skipping import settle_backfills
from lm_assets.engine.graph import Graph
from lm_assets.engine.node import Node, with_upstream
from lm_assets.errors import UserError
from lm_assets.progress import printable
from lm_assets.store.hashing import hash_value
from lm_assets.store.outputs import asset_label

QUIET_SECONDS = 10
_RECIPE = "lm_assets/recipe"
_NAMED = 5
_WRITTEN = "Being written"
_UNANSWERED = "Materialize it yourself, since the sensor never asks a teacher or a judge"
_HEADINGS = {
    RunState.FAILED: "Failed",
    RunState.CANCELED: "Canceled",
    RunState.INTERRUPTED: f"Interrupted {TRIES} times",
    RunState.GOING: "Being built",
}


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
        end_killed_runs(context.instance)
        settle_backfills(context.instance)
        requested = Requested(context.instance, context.cursor)
        try:
            outcome = _Tick(catalogue, catalogue.graph(), context.instance, requested).decide()
        except UserError as error:
            requested.forget_failures()  # A run may have failed for this alone, and deserves another try.
            outcome = dg.SkipReason(printable(str(error)))
        context.update_cursor(requested.cursor)
        return outcome

    return follow_files


class _Tick:
    def __init__(
        self, catalogue: Catalogue, graph: Graph, instance: dg.DagsterInstance, requested: Requested
    ) -> None:
        self.catalogue, self.graph, self.instance, self.requested = catalogue, graph, instance, requested

    def decide(self) -> dg.RunRequest | dg.SkipReason:
        recipe = self.graph.recipe
        self._require_loaded(Catalogue.of(self.graph).followed)
        if gone := [asset for asset in self.catalogue.followed if asset not in self.graph.layout]:
            raise UserError(f"The recipe `{self.graph.name}` has no `{gone[0]}` now; reload the definitions.")
        if outcome := self._follow_files():
            return outcome
        for asset in ["training_set", *([recipe.result_asset] if recipe.retrain else [])]:
            self._require_loaded([asset])
            for node in self._behind([self.graph.node(asset)]):
                if state := self._state(node):
                    lines = [f"{_HEADINGS[state]}: {node.label}.", *self._advice([node], asset)]
                    return dg.SkipReason(printable("\n".join(lines)))
                if _sends_requests(node):
                    return dg.SkipReason(f"{_UNANSWERED}: {node.label}.")
                return self._request([node], [asset], {})
        self.requested.keep_only(set())  # What is left is of files that have gone.
        return dg.SkipReason("Up to date.")

    def _require_loaded(self, assets: Iterable[str]) -> None:
        """A sensor can request only the assets that were loaded with it."""
        if new := [asset for asset in assets if asset not in self.catalogue.specs]:
            raise UserError(f"The recipe `{self.graph.name}` now has `{new[0]}`; reload the definitions.")

    def _follow_files(self) -> dg.RunRequest | dg.SkipReason | None:
        """None once every file is built."""
        graph = self.graph
        quiet = {file.partition: file for file in graph.resolved.sources if _is_quiet(file)}
        shards = [graph.file_node(self.catalogue.followed[-1], file) for file in quiet.values()]
        graph.store.save_file_hashes()
        failed: dict[str, str] = {}
        for asset in self.catalogue.followed:
            failed |= failed_runs(self.instance, self.catalogue.key(asset), True)
        behind = self._behind(shards, failed)
        costly = {node for node in behind if _sends_requests(node)}
        due = [node for node in behind if node not in costly and not self._state(node)]
        writing = _open_for_writing() if due else set()
        due = [node for node in due if os.path.realpath(quiet[node.partition].path) not in writing]
        known = set(self.instance.get_dynamic_partitions(self.catalogue.partitions_name))
        ready = known | {node.partition for node in {*shards} - {*behind} | {*due}}
        partitions = [file.partition for file in graph.resolved.sources if file.partition in ready]
        sync_partitions(self.instance, self.catalogue, partitions)
        if due:
            return self._backfill(due)
        headings = {
            file.partition: _WRITTEN for file in graph.resolved.sources if file.partition not in quiet
        }
        for node in behind:
            headings[node.partition] = _HEADINGS[state] if (state := self._state(node)) else _WRITTEN
        headings |= {node.partition: _UNANSWERED for node in costly}
        return self._waiting(headings, behind) if headings else None

    def _waiting(self, headings: dict[str, str], behind: list[Node]) -> dg.SkipReason:
        sentences = []
        for heading in (*_HEADINGS.values(), _UNANSWERED, _WRITTEN):
            if files := [partition_name(key) for key in headings if headings[key] == heading]:
                more = f" and {len(files) - _NAMED:,} more" if files[_NAMED:] else ""
                sentences.append(f"{heading}: {', '.join(files[:_NAMED])}{more}.")
        lines = [f"training_set waits. {' '.join(sentences)}", *self._advice(behind, "training_set")]
        return dg.SkipReason(printable("\n".join(lines)))

    def _state(self, node: Node) -> RunState | None:
        return self.requested.state(node.label, _version(node))

    def _advice(self, nodes: list[Node], asset: str) -> list[str]:
        """The errors of the nodes that failed, and how to build those that the sensor has given up on."""
        states = {node.label: self._state(node) for node in nodes}
        runs = [self.requested.run_id(label) for label in states if states[label] == RunState.FAILED]
        errors = [
            data.user_failure_data.description
            for run in list(dict.fromkeys(runs))[:_NAMED]
            for event in self.instance.all_logs(run, dg.DagsterEventType.STEP_FAILURE)
            if (data := event.get_dagster_event().step_failure_data).user_failure_data
            and data.user_failure_data.description
        ]
        given_up = set(states.values()) - {None, RunState.GOING}
        advice = f"Materialize {asset_label(self.graph.name, asset)} to try again."
        return [*errors, advice] if given_up else []

    def _behind(self, nodes: list[Node], failed: Collection[str] = ()) -> list[Node]:
        """Those that the store lacks, or that Dagster knows at another version, as failed or as unsynced."""
        if not nodes:
            return []
        key = self.catalogue.key(nodes[0].asset)
        known = latest_tags(self.instance, key, {node.partition for node in nodes})
        behind = []
        for node in nodes:
            tags = known.get(node.partition, {})
            current = tags.get(DATA_VERSION) == _version(node) and node.partition not in failed
            if current and node.stored() and (node.partition or not self._predates_the_files(tags)):
                self.requested.forget(node.label)
            else:
                behind.append(node)
        return behind

    def _predates_the_files(self, tags: dict[str, str]) -> bool:
        """A run that builds files brings what follows them up to date as it ends, if it can."""
        shards = self.catalogue.key(self.catalogue.followed[-1])
        return predates_input(self.instance, tags, shards) and not in_use(self.instance, self.catalogue)

    def _backfill(self, nodes: list[Node]) -> dg.RunRequest:
        by_key = {node.partition: node for node in nodes}
        keys = as_range(self.instance, self.catalogue, set(by_key))
        return self._request([by_key[key] for key in keys], self.catalogue.followed, range_tags(keys))

    def _request(self, nodes: list[Node], assets: list[str], tags: dict[str, str]) -> dg.RunRequest:
        versions, selection = {node.label: _version(node) for node in nodes}, map(self.catalogue.key, assets)
        return self.requested.add(versions, list(selection), tags | {_RECIPE: self.graph.name})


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
