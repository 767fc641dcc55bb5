"""A `Folder` in object storage, in which a builder that has lost its lease can do no harm.

A check before a write is not enough, since the writer may be frozen between the two. So each holder of the
run's lease writes under keys of its term, and removes none of a later term. A reader takes the latest.
Storage cannot rename, so a subfolder counts as published once its index, which is written last, exists.
"""

import re
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from lm_assets.store.atomic import aside, remove_folder
from lm_assets.store.leases import LeaseLost, Ticket, Tickets
from lm_assets.store.remote import Remote

INDEX = "state.json"

Opened = tuple[Any, Callable[[str], Path]]


class _Entry(NamedTuple):
    term: int
    name: str

    @property
    def key(self) -> str:
        return self.name if self.term == 1 else f"lease-{self.term}/{self.name}"

    @property
    def subfolder(self) -> str:
        return self.name.partition("/")[0]

    @property
    def is_index(self) -> bool:
        return self.name.endswith(f"/{INDEX}")


class FencedFolder:
    def __init__(self, path: Path, run_url: str, name: str) -> None:
        """`path` is for drafts and downloads. For a holder of the lease, `run_url` ends in `#TICKET`."""
        plain, _, ticket = run_url.rpartition("#")
        self.path, self._ticket = path, Ticket.parse(ticket)
        self._run = plain if self._ticket else run_url
        self._term = self._ticket.term if self._ticket else 1
        self._remote = Remote(f"{self._run}/{name}")
        self._latest_keys: dict[str, str] = {}
        """By name, from the last listing, so that reading many files takes only one."""

    def names(self) -> list[str]:
        self._latest_keys = {entry.name: entry.key for entry in self._entries()}
        return list(self._latest_keys)

    def read_json(self, name: str) -> Any:
        if not self._latest_keys:
            self.names()
        return self._remote.read_json(self._latest_keys.get(name, name))

    def write_json(self, name: str, value: Any) -> None:
        self._remote.write_json(_Entry(self._term, name).key, value)
        self._latest_keys = {}

    def remove(self, names: Iterable[str]) -> None:
        unwanted = set(names)
        self._remove(entry for entry in self._entries() if entry.name in unwanted)

    def check_lease(self) -> None:
        store, _, fingerprint = self._run.rpartition("/runs/")
        held = self._ticket
        # A later command in the same project folder may be following this very batch job.
        if held and any(later.folder != held.folder for later in Tickets(store, fingerprint).after(held)):
            raise LeaseLost("Another machine has taken over this run, so it stops here.")

    def stage(self, subfolder: str, file: Path) -> None:
        self._remote.upload(file, _Entry(self._term, f"{subfolder}/{file.name}").key)
        file.unlink()

    def publish(self, subfolder: str, draft: Path, index: Any, file_count: int) -> None:
        self.write_json(f"{subfolder}/{INDEX}", index)
        try:
            self.check_lease()
        except LeaseLost:
            written = [e for e in self._entries() if e.term == self._term and e.subfolder == subfolder]
            if len(written) <= file_count:  # The successor has removed some, so it would look damaged.
                self._remove(written)
            raise

    def subfolders(self) -> list[str]:
        return list(_published(self._entries()))

    @contextmanager
    def open(self, subfolder: str) -> Iterator[Opened]:
        key = _Entry(_published(self._entries()).get(subfolder, 1), subfolder).key
        scratch = aside(self.path / subfolder)

        def fetch(name: str) -> Path:
            self._remote.download(f"{key}/{name}", scratch / name)
            return scratch / name

        try:
            yield self._remote.read_json(f"{key}/{INDEX}"), fetch
        finally:
            shutil.rmtree(scratch, ignore_errors=True)

    def retain(self, choose: Callable[[list[str]], Collection[str]]) -> None:
        entries = self._entries()  # One listing decides everything, since a successor may be writing.
        terms = _published(entries)
        kept = {(terms[name], name) for name in choose(list(terms))}
        # Once a successor has written, what to keep of the earlier terms is for it to say.
        if all(entry.term <= self._term for entry in entries):
            dropped = [entry for entry in entries if (entry.term, entry.subfolder) not in kept]
            self._remove(entry for entry in dropped if entry.is_index)
            self._remove(entry for entry in dropped if not entry.is_index)
        remove_all_but(self.path, {name for _, name in kept})

    def _entries(self) -> list[_Entry]:
        """The objects of every term, the earliest term first."""
        matches = (re.fullmatch(r"(?:lease-(\d+)/)?(.*)", key, re.S) for key in self._remote.listing())
        return sorted(_Entry(int(match[1] or 1), match[2]) for match in matches if match)

    def _remove(self, entries: Iterable[_Entry]) -> None:
        self._remote.remove_all([entry.key for entry in entries if entry.term <= self._term])


def _published(entries: list[_Entry]) -> dict[str, int]:
    """The latest term that has published each subfolder."""
    return {entry.subfolder: entry.term for entry in entries if entry.is_index}


def remove_all_but(folder: Path, kept: Collection[str]) -> None:
    for path in list(folder.glob("*")):
        if path.name not in kept:
            remove_folder(path)
