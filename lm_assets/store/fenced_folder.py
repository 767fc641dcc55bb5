"""A part of a run in object storage, in which a builder that has lost its lease can do no harm.

A check before a write is not enough, since the writer may be frozen between the two. So each holder of the
run's lease writes under keys of its own term, and removes none of a later term. A reader takes the latest.
"""

import re
from typing import NamedTuple

from lm_assets.store.leases import LeaseLost, Ticket, Tickets
from lm_assets.store.remote import Remote


class Entry(NamedTuple):
    term: int
    name: str

    @property
    def key(self) -> str:
        """The first term has the layout that there was before leases."""
        return self.name if self.term == 1 else f"lease-{self.term}/{self.name}"


class FencedFolder:
    def __init__(self, run_url: str, name: str) -> None:
        """`run_url` is as `Store.run_url` gives it: for a holder of the lease, it ends in `#TICKET`."""
        plain, _, ticket = run_url.rpartition("#")
        self._ticket = Ticket.parse(ticket)
        self._run = plain if self._ticket else run_url
        self.term = self._ticket.term if self._ticket else 1
        self.remote = Remote(f"{self._run}/{name}")

    def own(self, name: str) -> str:
        """The key to write it under."""
        return Entry(self.term, name).key

    def entries(self) -> list[Entry]:
        """Of every term, the earliest first."""
        found = (re.fullmatch(r"(?:lease-(\d+)/)?(.*)", key, re.S) for key in self.remote.listing())
        return sorted(Entry(int(match[1] or 1), match[2]) for match in found if match)

    def remove(self, entries: list[Entry]) -> None:
        self.remote.remove_all([entry.key for entry in entries if entry.term <= self.term])

    def check(self) -> None:
        """Stops a worker whose work has gone to another machine, even if its own command is gone."""
        store, _, fingerprint = self._run.rpartition("/runs/")
        own = self._ticket
        # The next command in its own folder may be following this very batch job.
        if own and any(later.folder != own.folder for later in Tickets(store, fingerprint).after(own)):
            raise LeaseLost("Another machine has taken over this run, so it stops here.")
