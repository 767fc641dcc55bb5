"""What a sensor has requested and not yet seen built, and what became of each request."""

import json
import time
import uuid
from typing import NamedTuple

import dagster as dg

from lm_assets.defs.run_health import RunState, start_is_overdue, state_of

TRIES = 5
"""How often one build is requested. A build that ends its own process, as for want of memory, must stop."""
_REQUEST = "lm_assets/request"


class _Entry(NamedTuple):
    version: str
    request: str
    time: float
    tries: int


class Requested:
    """It is kept in the sensor's cursor, by each node's label."""

    def __init__(self, instance: dg.DagsterInstance, cursor: str | None) -> None:
        """Reads the runs at once, so that all that an ended run reported is in whatever is read next."""
        stored = json.loads(cursor or "{}").get("requested", {})
        self._entries = {label: _Entry(*entry) for label, entry in stored.items()}
        self._states: dict[str, RunState] = {}
        self._runs: dict[str, str] = {}
        for request, at in {entry.request: entry.time for entry in self._entries.values()}.items():
            # The daemon may have been stopped before it made the run, or the run may have been deleted.
            self._states[request] = RunState.INTERRUPTED if start_is_overdue(instance, at) else RunState.GOING
            for record in instance.get_run_records(dg.RunsFilter(tags={_REQUEST: request}), limit=1):
                self._states[request] = state_of(instance, record)
                self._runs[request] = record.dagster_run.run_id

    @property
    def cursor(self) -> str:
        return json.dumps({"requested": self._entries})

    def state(self, label: str, version: str) -> RunState | None:
        """Why a node that is still not built is not to be requested now. None if it is to be."""
        entry = self._entries.get(label)
        if not entry or entry.version != version:
            return None
        if (state := self._states[entry.request]) in (RunState.INTERRUPTED, RunState.SUCCEEDED):
            # A run succeeds without building this version if a file changed under it, and then changed back.
            return RunState.INTERRUPTED if entry.tries >= TRIES else None
        return state

    def run_id(self, label: str) -> str:
        return self._runs[self._entries[label].request]

    def add(self, versions: dict[str, str], assets: list[dg.AssetKey], tags: dict[str, str]) -> dg.RunRequest:
        """Requests one run, for the nodes with these labels."""
        request, now = uuid.uuid4().hex[:12], round(time.time())
        for label, version in versions.items():
            last = self._entries.get(label)
            tries = last.tries + 1 if last and last.version == version else 1
            self._entries[label] = _Entry(version, request, now, tries)
        return dg.RunRequest(request, tags=tags | {_REQUEST: request}, asset_selection=assets)

    def forget(self, label: str) -> None:
        self._entries.pop(label, None)

    def keep_only(self, labels: set[str]) -> None:
        self._entries = {label: entry for label, entry in self._entries.items() if label in labels}

    def forget_failures(self) -> None:
        states = {label: self._states.get(entry.request) for label, entry in self._entries.items()}
        self.keep_only({label for label, state in states.items() if state != RunState.FAILED})
