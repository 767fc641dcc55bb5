"""Builds what the store lacks, and reuses the rest."""

import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby

from lm_assets.data.parallel import WORTH_PROCESSES, cores
from lm_assets.errors import UserError
from lm_assets.progress import Log, Progress, duration
from lm_assets.stages.node import Node, Work, with_upstream
from lm_assets.store.store import Result, Store

_ERRORS_SHOWN = 10
_FILES_NAMED = 20
_ANNOUNCED = ("rows_kept", "train_rows", "validation_rows", "rows_rejected", "rows_truncated", "tokens")


class Builder:
    def __init__(self, store: Store, log: Log) -> None:
        self.store, self.log = store, log
        self.results: dict[Node, Result] = {}
        """All that is done, in order. It stands even where a later build fails."""
        self.built: set[Node] = set()

    def ensure(self, targets: Iterable[Node]) -> None:
        nodes = [node for node in with_upstream(targets) if node not in self.results]
        try:
            # Every file comes first, so that a fault in the data is found before any model is trained.
            self._files([node for node in nodes if node.partition])
            for node in sorted(nodes, key=lambda node: node.asset != "training_set"):
                if not node.partition:
                    self._one(node, spread=False, announce=True)
                    self.store.set_output(node.recipe, node.asset, self.results[node].path)
        finally:
            done = sorted((node for node in nodes if node in self.results), key=lambda node: node.recipe)
            for recipe, own in groupby(done, key=lambda node: node.recipe):
                self.store.record_builds(recipe, [node.record() for node in own])
            self.store.save_file_hashes()

    def _files(self, nodes: list[Node]) -> None:
        waiting: dict[tuple[str, str], list[Node]] = {}
        for node in nodes:
            if result := self.store.find(node.asset, node.fingerprint):
                self.results[node] = result
            else:
                waiting.setdefault((node.recipe, node.partition), []).append(node)
        sizes = [chain[0].source_bytes for chain in waiting.values()]
        progress = Progress(self.log, "Files", len(waiting))
        errors: dict[str | None, None] = {}
        spread = sum(sizes) > WORTH_PROCESSES

        def build_file(chain: list[Node]) -> str | None:
            try:
                for node in chain:
                    self._one(node, spread, announce=len(waiting) <= _FILES_NAMED)
            except UserError as error:
                return str(error)
            return None

        threads = ThreadPoolExecutor(cores())
        try:
            for done, error in enumerate(threads.map(build_file, waiting.values()), 1):
                errors[error] = None
                progress.update(done, f"{done:,} of {len(waiting):,}")
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
        if messages := [error for error in errors if error]:
            more = (
                [f"{len(messages) - _ERRORS_SHOWN} more files failed."]
                if len(messages) > _ERRORS_SHOWN
                else []
            )
            raise UserError("\n".join(messages[:_ERRORS_SHOWN] + more))

    def _one(self, node: Node, spread: bool, announce: bool) -> None:
        result = self.store.find(node.asset, node.fingerprint)
        if not result:
            with self.store.lock(
                node.fingerprint, lambda: self.log(f"Waiting for another build of {node.label}.")
            ):
                result = self.store.find(node.asset, node.fingerprint) or self._build(node, spread, announce)
        self.results[node] = result

    def _build(self, node: Node, spread: bool, announce: bool) -> Result:
        if not node.partition:
            self.log(f"Building {node.label}.")
        started = time.monotonic()
        try:
            with self.store.draft(node.fingerprint) as folder:
                metrics = node.build(
                    Work(folder, node.fingerprint, self.results.__getitem__, self.log, spread)
                )
                seconds = time.monotonic() - started
                identity = {
                    key: getattr(node, key)
                    for key in ("asset", "fingerprint", "version", "settings", "inputs")
                }
                result = self.store.publish(folder, identity | {"metrics": metrics | {"seconds": seconds}})
        except OSError as error:
            raise UserError(
                f"{node.label} could not be stored ({error}). Nothing built before is lost."
            ) from None
        node.after(result)
        self.built.add(node)
        if announce:
            counts = [f"{metrics[key]:,} {key.replace('_', ' ')}" for key in _ANNOUNCED if metrics.get(key)]
            counts += [f"{n:,} removed ({why})" for why, n in metrics.get("rows_removed", {}).items() if n]
            self.log(
                f"Built {node.label} in {duration(seconds)}" + (f": {', '.join(counts)}." if counts else ".")
            )
        return result
