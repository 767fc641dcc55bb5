"""Builds what the store lacks, and reuses the rest."""

from collections.abc import Iterable
from concurrent.futures import BrokenExecutor, ThreadPoolExecutor
from contextlib import nullcontext
from itertools import groupby
from operator import attrgetter

from lm_assets.backends.backend import FileTask
from lm_assets.backends.choice import open_backend
from lm_assets.data import parallel
from lm_assets.engine.deferred import DeferredNode
from lm_assets.engine.node import FileStage, Node, Work, with_upstream
from lm_assets.errors import UserError
from lm_assets.progress import Log, Notice, Progress, duration
from lm_assets.store.activity import reported
from lm_assets.store.leases import LeaseLost
from lm_assets.store.outputs import set_output
from lm_assets.store.records import record_builds
from lm_assets.store.result import Damaged, Result
from lm_assets.store.store import Hold, Store

_ERRORS_SHOWN = 10
_FILES_NAMED = 20
_WORTH_A_LEASE = 50_000_000
"""Bytes. A smaller file is built twice sooner than it is waited for, and the first to publish wins."""


class Builder:
    def __init__(self, store: Store, log: Log, noticed: set[str] | None = None) -> None:
        """`noticed` holds the notices that have been given, where several builders serve one run."""
        self.noticed = set() if noticed is None else noticed
        self.store, self._log, self.backend = store, log, open_backend(store)
        self.results: dict[Node, Result] = {}
        """The results so far, in order. They remain valid if a later build fails."""
        self.built: set[Node] = set()
        self.goals: list[Node] = []
        """What a later step is to build from these results. One that could not be built stops them too."""

    def log(self, line: str) -> None:
        if isinstance(line, Notice):
            if line in self.noticed:
                return
            self.noticed.add(line)
        self._log(str(line))

    def result(self, node: Node) -> Result:
        self.ensure([node])
        return self.results[node]

    def ensure(self, targets: Iterable[Node]) -> None:
        nodes = with_upstream(targets)
        try:
            with self.store.claim(self.log) as hold:
                try:
                    self._ensure_all(nodes, hold)
                except Damaged as error:
                    self.log(str(error))
                    self.results.clear()
                    self._ensure_all(nodes, hold)
        except OSError as error:
            raise UserError(f"The store cannot be used ({error}). Nothing built before is lost.") from None

    def _ensure_all(self, wanted: list[Node], hold: Hold) -> None:
        nodes = [node for node in wanted if node not in self.results]
        unheld = set(nodes)

        def hold_what_is_known() -> None:
            if known := {node for node in unheld if not node.pending}:
                hold([node.fingerprint for node in known])
                unheld.difference_update(known)

        def ensure(further: Node) -> Result:
            self._ensure_all(with_upstream([further]), hold)
            return self.results[further]

        def ensure_in_order(chosen: list[Node]) -> None:
            for node in with_upstream(chosen):
                if node in self.results:
                    continue
                if isinstance(node, DeferredNode):
                    self._ensure_all(with_upstream(node.resolve(ensure, self.log).needs), hold)
                hold_what_is_known()
                self._build_files(nodes) if isinstance(node.build, FileStage) else self._ensure_one(node)

        try:
            self.store.notices += [notice for node in nodes for notice in node.kind.notices(node)]
            self._give_notices()
            self.store.lock_commits()
            # Data comes first, so that a fault in it is found before any model is downloaded or trained.
            hold_what_is_known()
            self._build_files(nodes)
            asks_teacher = [node for node in nodes if node.partition and node.requests]
            ensure_in_order([*asks_teacher, *(node for node in nodes if node.kind.has_digest)])
            for node in with_upstream([*nodes, *self.goals]):
                if node not in self.results:
                    node.kind.check_resources(node)
            ensure_in_order(nodes)
        finally:
            done = [node for node in nodes if node in self.results and not node.hidden]
            for recipe, of_recipe in groupby(sorted(done, key=attrgetter("recipe")), attrgetter("recipe")):
                record_builds(self.store, recipe, [node.record() for node in of_recipe])
            self.store.save_file_hashes()
            self._give_notices()

    def _ensure_one(self, node: Node) -> None:
        node.kind.check(node, self.results.__getitem__)
        result = self._find_or_build(node, waiting_bytes=0, announce=True)
        if node.kind.has_digest:
            self.store.note_digest(result)
        node.kind.used(node, self.results.__getitem__, self.log)
        if not (node.hidden or node.partition):
            set_output(self.store, node.recipe, result)
            self.store.keep_spares(result)
        self._give_notices()

    def _build_files(self, nodes: list[Node]) -> None:
        """Builds the source files in parallel, each up to its first stage that needs another result."""
        waiting: dict[tuple[str, str], list[Node]] = {}
        reached = set(self.results)
        for node in nodes:
            if node in reached or not (isinstance(node.build, FileStage) and reached.issuperset(node.needs)):
                continue
            reached.add(node)
            if result := node.stored():
                self._use(node, result)
            else:
                waiting.setdefault((node.recipe, node.partition), []).append(node)
        stages = [chain[0].build for chain in waiting.values()]
        waiting_bytes = sum(s.source_bytes for s in stages if isinstance(s, FileStage))
        progress = Progress(self.log, "Files", len(waiting))
        errors: dict[str | None, None] = {}

        def build_file(chain: list[Node]) -> str | None:
            try:
                for node in chain:
                    self._find_or_build(node, waiting_bytes, announce=len(waiting) <= _FILES_NAMED)
            except Damaged:
                raise
            except UserError as error:
                return str(error)
            return None

        threads = ThreadPoolExecutor(self.backend.files_at_once(waiting_bytes > parallel.WORTH_PROCESSES))
        try:
            for done, error in enumerate(threads.map(build_file, waiting.values()), 1):
                errors[error] = None
                progress.update(done, f"{done:,} of {len(waiting):,}")
        except BaseException as stop:
            if not isinstance(stop, Exception):  # Ctrl-C, SIGTERM or a cancel.
                self.backend.cancel_files()
            raise
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
        if messages := [error for error in errors if error]:
            more = [f"{len(messages) - _ERRORS_SHOWN} more files failed."] if messages[_ERRORS_SHOWN:] else []
            raise UserError("\n".join(messages[:_ERRORS_SHOWN] + more))

    def _find_or_build(self, node: Node, waiting_bytes: int, announce: bool) -> Result:
        if not (result := node.stored()):
            waiting = f"Waiting for another build of {node.label}."
            with self.store.lock(node.fingerprint, lambda: self.log(waiting)):
                while not result:
                    try:
                        result = self._build_under_lease(node, waiting_bytes, announce)
                    except LeaseLost as error:
                        self.log(str(error))
                        result = node.stored()
        return self._use(node, result)

    def _build_under_lease(self, node: Node, waiting_bytes: int, announce: bool) -> Result:
        small = isinstance(node.build, FileStage) and node.build.source_bytes < _WORTH_A_LEASE
        about = {"recipe": node.recipe, "asset": node.asset}
        lease = self.store.lease(node.fingerprint, node.label, self.log, **about)
        with nullcontext(self.log) if small else lease as watched:
            if result := node.stored():
                return result
            with reported(self.store, node.fingerprint, node.recipe, node.asset, watched) as log:
                return self._build(node, waiting_bytes, announce, log)

    def _use(self, node: Node, result: Result) -> Result:
        self.results[node] = self.store.share(self.store.mend(result))
        self.backend.release(node.fingerprint)
        return self.results[node]

    def _build(self, node: Node, waiting_bytes: int, announce: bool, log: Log) -> Result:
        try:
            if isinstance(build := node.build, FileStage):
                inputs = [self.results[need] for need in node.needs]
                sizes = (build.source_bytes, build.portable, waiting_bytes)
                task = FileTask(node.label, node.identity, build.prepare(), inputs, *sizes)
                result = self.backend.build_file(task, log)
            else:
                log(f"Building {node.label}.")
                private = {"private": node.kind.private} if node.kind.private else {}
                given = (node.fingerprint, self.results.__getitem__, log)
                result = self.store.build(node.identity | private, lambda folder: build(Work(folder, *given)))
        except OSError as error:
            raise UserError(
                f"{node.label} could not be stored ({error}). Nothing built before is lost."
            ) from None
        except BrokenExecutor:
            raise UserError(
                "A process that reads the data was killed, most likely for want of memory. Nothing built is "
                "lost; run again, with fewer processes if need be, as in `LOKY_MAX_CPU_COUNT=2`."
            ) from None
        node.kind.published(node, self.results.__getitem__)
        self.built.add(node)
        if announce:
            counts, took = ", ".join(node.kind.counts(result.metrics)), duration(result.metrics["seconds"])
            self.log(f"Built {node.label} in {took}" + (f": {counts}." if counts else "."))
        return result

    def _give_notices(self) -> None:
        while self.store.notices:
            self.log(Notice(self.store.notices.pop(0)))
