"""Leases in object storage: one holder at a time, until it lets go or falls silent.

Each taking of a lease is a separate object, `TERM-FOLDER-RANDOM.json`, and the highest term stands. A
contender writes its object and then lists: it has won unless it sees another of its term or above. Of two
contenders, one at least sees the other, so storage needs no conditional writes. The holder keeps rewriting
its object, and a waiter counts on its local clock for how long that has not changed.

A lease spares work. It is not what keeps a former holder from doing harm: see `fenced_folder.py`.
"""

import random
import re
import socket
import threading
import time
import uuid
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from lm_assets.errors import UserError
from lm_assets.progress import Log, printable, step_counts
from lm_assets.store.hashing import hash_value
from lm_assets.store.remote import Remote
from lm_assets.store.versioned_json import readable, stamped

_RENEWALS, _LOOKS = 6, 12
"""In each lease time: by the holder, and by one who waits."""
_HELD, _ENDED = ".json", ".ended"

Holder = dict[str, Any]


class LeaseLost(UserError):
    """Another project folder has taken the work over."""


class Ticket(NamedTuple):
    """One taking of a lease."""

    term: int
    folder: str
    """Identifies the project folder that took it."""
    random: str

    def __str__(self) -> str:
        return f"{self.term:08}-{self.folder}-{self.random}"

    @classmethod
    def parse(cls, text: str) -> "Ticket | None":
        match = re.fullmatch(r"(\d+)-(\w+)-(\w+)", text)
        return cls(int(match[1]), match[2], match[3]) if match else None


class Tickets:
    """The tickets of one lease."""

    def __init__(self, store_url: str, name: str, patient: bool = True) -> None:
        self.remote = Remote(f"{store_url}/leases/{name}", patient)

    def listed(self) -> dict[Ticket, bool]:
        """Each, and whether it has ended."""
        return _listed(list(self.remote.listing()))

    def standing(self, listed: dict[Ticket, bool]) -> dict[Ticket, Holder]:
        """What each says of its holder. There are several only while contenders meet."""
        keys = {ticket: f"{ticket}{_HELD}" for ticket in _standing(listed)}
        return {
            ticket: readable(self.remote.read_json(key), f"{self.remote.url}/{key}") or {}
            for ticket, key in keys.items()
        }

    def after(self, ticket: Ticket) -> list[Ticket]:
        return [other for other in self.listed() if other.term > ticket.term]

    def end(self, ticket: Ticket) -> None:
        """Writes a separate object, which no late renewal can undo."""
        self.remote.write_json(f"{ticket}{_ENDED}", stamped({}))


class Lease:
    def __init__(self, store_url: str, name: str, ticket: Ticket, holder: Holder, label: str) -> None:
        self.name, self.ticket, self._holder, self._label = name, ticket, holder, label
        self._tickets, self._hasty = Tickets(store_url, name), Tickets(store_url, name, patient=False)
        self._lost, self._over, self._renewals = threading.Event(), threading.Event(), count()

    def check(self) -> None:
        if self._tickets.after(self.ticket):
            raise self.loss()

    def lost(self) -> bool:
        """As far as can be told at once."""
        with suppress(UserError):
            if self._hasty.after(self.ticket):
                self._lost.set()
        return self._lost.is_set()

    def watching(self, log: Log) -> Log:
        """A log that shares the step with other machines, and stops the work once the lease is lost."""

        def watched(line: str) -> None:
            if self._lost.is_set():
                raise self.loss()
            self._holder.update(step_counts(line))
            log(line)

        return watched

    def loss(self) -> LeaseLost:
        return LeaseLost(f"Another machine has taken over {self._label}, since this one was silent too long.")

    def win(self) -> bool:
        self._write(self._tickets)
        others = self._tickets.listed().keys() - {self.ticket}
        if any(other.term >= self.ticket.term for other in others):
            self._tickets.end(self.ticket)
            return False
        self._tickets.remote.remove_all([f"{old}{state}" for old in others for state in (_HELD, _ENDED)])
        threading.Thread(target=self._renew, daemon=True).start()
        return True

    def release(self) -> None:
        self._over.set()
        with suppress(UserError):  # It then runs out.
            self._hasty.end(self.ticket)

    def _write(self, tickets: Tickets) -> None:
        content = stamped(self._holder | {"renewal": next(self._renewals)})
        tickets.remote.write_json(f"{self.ticket}{_HELD}", content)

    def _renew(self) -> None:
        while not self._over.wait(self._holder["seconds"] / _RENEWALS):
            with suppress(UserError):  # Nobody can take it while storage is down.
                self._write(self._hasty)
            if self.lost():
                return


class Leases:
    """As one project folder takes them."""

    def __init__(self, store_url: str, seconds: float, project: Path) -> None:
        self._url, self._seconds, self._place = store_url, seconds, str(project.resolve())
        self._folder = hash_value([self._place, project.stat().st_ino])[:12]
        self._losses: Counter[str] = Counter()

    @contextmanager
    def held(self, name: str, label: str, log: Log, **about: str) -> Iterator[Lease]:
        """The caller holds the folder's lock of that name. An error after a loss becomes `LeaseLost`."""
        # Two that each fall silent for too long would otherwise take it from each other for ever.
        seconds = self._seconds * 2 ** self._losses[name]
        holder = {"host": socket.gethostname(), "place": self._place, "seconds": seconds, **about}
        while True:
            ticket = Ticket(self._free_term(name, label, log), self._folder, uuid.uuid4().hex[:8])
            if (lease := Lease(self._url, name, ticket, holder, label)).win():
                break
            time.sleep(random.SystemRandom().uniform(0, 1))
        try:
            yield lease
        except Exception:
            if not lease.lost():
                raise
            self._losses[name] += 1
            raise lease.loss() from None
        finally:
            lease.release()

    def taken(self, name: str = "") -> set[str]:
        """The names, of one lease or of all, that nobody has let go of. A holder may be dead."""
        keys: dict[str, list[str]] = {}
        for key in Remote(f"{self._url}/leases/{name}").listing():
            lease, _, ticket = key.rpartition("/")
            keys.setdefault(lease or name, []).append(ticket)
        return {lease for lease, tickets in keys.items() if _standing(_listed(tickets))}

    def elsewhere(self, name: str) -> Holder | None:
        """Another folder that holds it, and that storage, by the storage's clock, has lately heard from."""
        tickets = Tickets(self._url, name)
        for ticket, holder in tickets.standing(tickets.listed()).items():
            silent = tickets.remote.age(f"{ticket}{_HELD}") or 0
            if not self._is_ours(ticket, holder) and silent <= self._time_of(holder):
                return holder
        return None

    def _free_term(self, name: str, label: str, log: Log) -> int:
        """Waits until the lease is let go of, or has run out."""
        tickets, looks, told = Tickets(self._url, name), 0, set()
        before: dict[Ticket, Holder] = {}
        while True:
            started, listed = time.monotonic(), tickets.listed()
            others = tickets.standing(listed)
            if not self._losses[name]:  # This process has the folder's lock, so its earlier holder is dead.
                others = {ticket: by for ticket, by in others.items() if not self._is_ours(ticket, by)}
            seconds = max(map(self._time_of, others.values()), default=0)
            # Where storage was slow to answer, the holder could not reach it either.
            prompt = time.monotonic() - started < max(seconds / 2, 1)
            looks = looks + 1 if others == before and prompt else 0
            who = " and ".join(map(described, others.values()))
            if others and looks >= _LOOKS:
                log(f"Nothing has been heard from {who} for {seconds:g} s, so this machine takes over.")
            if looks >= _LOOKS or not others:
                return max((ticket.term for ticket in listed), default=0) + 1
            if who not in told:
                told.add(who)
                log(f"Waiting for {who}, which is at work on {label}.")
            before = others
            time.sleep(seconds / _LOOKS)

    def _is_ours(self, ticket: Ticket, holder: Holder) -> bool:
        return (ticket.folder, holder.get("host")) == (self._folder, socket.gethostname())

    def _time_of(self, holder: Holder) -> float:
        """The holder's setting counts, since it renews by that."""
        seconds = holder.get("seconds")
        return seconds if isinstance(seconds, int | float) and seconds > 0 else self._seconds


def described(holder: Holder) -> str:
    return printable(f"{holder['host']}:{holder.get('place')}") if "host" in holder else "another machine"


def _listed(keys: list[str]) -> dict[Ticket, bool]:
    tickets = filter(None, (Ticket.parse(key.rpartition(".")[0]) for key in keys))
    return {ticket: f"{ticket}{_ENDED}" in keys for ticket in tickets}


def _standing(listed: dict[Ticket, bool]) -> list[Ticket]:
    top = max((ticket.term for ticket in listed), default=0)
    return [ticket for ticket, ended in listed.items() if ticket.term == top and not ended]
