"""Builds what the store lacks, and reuses the rest."""

from collections.abc import Iterable
from concurrent.futures import BrokenExecutor, ThreadPoolExecutor
from functools import partial
from itertools import groupby
from operator import attrgetter
from pathlib import Path

from lm_assets.data.parallel import WORTH_PROCESSES, cores
from lm_assets.errors import UserError
from lm_assets.progress import Log, Progress, duration
from lm_assets.recipe.loader import load_settings
from lm_assets.stages.node import Node, Work, build_into, with_upstream
from lm_assets.stages.small_files import in_another_process
from lm_assets.store.result import Damaged, Result
from lm_assets.store.store import Store

_ERRORS_SHOWN = 10
_FILES_NAMED = 20
_TASKS_IN_FLIGHT = 256
_DATA = ("training_set", "questions")
_ANNOUNCED = ("rows_kept", "train_rows", "validation_rows", "rows_rejected", "rows_truncated", "tokens")


class Builder:
    def __init__(self, store: Store, log: Log) -> None:
        self.store, self.log = store, log
        self.results: dict[Node, Result] = {}
        """All that is done, in order. It stands even where a later build fails."""
        self.built: set[Node] = set()
        self.cluster = load_settings(store.project).ray

    def ensure(self, targets: Iterable[Node]) -> None:
        nodes = with_upstream(targets)
        try:
            with self.store.claim(node.fingerprint for node in nodes):
                try:
                    self._all(nodes)
                except Damaged as error:
                    self.log(str(error))
                    self.results.clear()
                    self._all(nodes)
        except OSError as error:
            raise UserError(f"The store cannot be used ({error}). Nothing built before is lost.") from None

    def _all(self, wanted: list[Node]) -> None:
        nodes = [node for node in wanted if node not in self.results]
        try:
            # Every file comes first, so that a fault in the data is found before any model is trained.
            self._files([node for node in nodes if node.partition])
            for node in sorted(nodes, key=lambda node: node.asset not in _DATA):
                if not node.partition:
                    node.gate(self.results.__getitem__)
                    self._one(node, spread=False, announce=True)
                    if not node.hidden:
                        self.store.set_output(node.recipe, node.asset, self.results[node].path)
        finally:
            done = [node for node in nodes if node in self.results and not node.hidden]
            for recipe, own in groupby(sorted(done, key=attrgetter("recipe")), attrgetter("recipe")):
                self.store.record_builds(recipe, [node.record() for node in own])
            self.store.save_file_hashes()

    def _files(self, nodes: list[Node]) -> None:
        waiting: dict[tuple[str, str], list[Node]] = {}
        for node in nodes:
            if result := self.store.find(node.asset, node.fingerprint):
                self.results[node] = self.store.share(result)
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
            except Damaged:
                raise
            except UserError as error:
                return str(error)
            return None

        # With twice the threads, the processes have work while results are hashed and published.
        threads = ThreadPoolExecutor(_TASKS_IN_FLIGHT if self.cluster else cores() * (1 + spread))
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
        self.results[node] = self.store.share(result)

    def _build(self, node: Node, spread: bool, announce: bool) -> Result:
        if not node.partition:
            self.log(f"Building {node.label}.")
        inputs = [self.results[need] for need in node.needs]
        try:
            if self.cluster and node.portable:
                from lm_assets.stages.ray_tasks import build_on_ray

                result = build_on_ray(self.cluster, self.store, node, self.log)
            else:
                work = Work(Path(), node.fingerprint, self.results.__getitem__, self.log, spread, inputs)
                whole = spread and node.source_bytes <= WORTH_PROCESSES and cores() > 1
                build = partial(in_another_process, node) if whole else node.build
                result = build_into(self.store, node.identity, build, work)
        except OSError as error:
            raise UserError(
                f"{node.label} could not be stored ({error}). Nothing built before is lost."
            ) from None
        except BrokenExecutor:
            raise UserError(
                "A process that reads the data was killed, most likely for want of memory. Nothing built is "
                "lost; run again, with fewer processes if need be, as in `LOKY_MAX_CPU_COUNT=2`."
            ) from None
        metrics, seconds = result.metrics, result.metrics["seconds"]
        node.after(result)
        self.built.add(node)
        if announce:
            counts = [f"{metrics[key]:,} {key.replace('_', ' ')}" for key in _ANNOUNCED if metrics.get(key)]
            counts += [f"{n:,} removed ({why})" for why, n in metrics.get("rows_removed", {}).items() if n]
            self.log(
                f"Built {node.label} in {duration(seconds)}" + (f": {', '.join(counts)}." if counts else ".")
            )
        return result
