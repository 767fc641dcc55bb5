"""Recognises the training rows that ask what an evaluation or a validation file asks."""

from collections.abc import Iterable
from typing import NamedTuple

from lm_assets.data.records.record import Record, keyed_content
from lm_assets.data.tokenizing.identity import question_hash, text_hash


class Asked(NamedTuple):
    """What a row asks, as hashes that ignore spaces. A text or a task asks itself."""

    opening: int
    """Its `question_hash`, which shards store."""
    system: int | None
    turns: tuple[int, ...]

    @classmethod
    def of(cls, record: Record, with_answers: bool) -> "Asked":
        if record.task or not (messages := record.messages):
            return cls(opening := question_hash(record), None, (opening,))
        system = "\0".join(message["content"] for message in messages if message["role"] == "system")
        roles = ("user", "tool", "assistant") if with_answers else ("user", "tool")
        turns = tuple(text_hash(keyed_content(message)) for message in messages if message["role"] in roles)
        return cls(question_hash(record), text_hash(system) if system else None, turns)


class AskedSet:
    """A row is in it if its turns are those of a member, or if either continues the other.

    Two conversations that share only their opening, such as a greeting, are different rows. So are two with
    different system messages, which may hold the very text that is asked about.
    """

    def __init__(self, members: Iterable[Asked]) -> None:
        self.openings: set[int] = set()
        self._whole: dict[int, set[int | None]] = {}
        self._starts: dict[int, set[int | None]] = {}
        """The system messages of the members that have these turns, and of those that start with them."""
        for asked in members:
            self.openings.add(asked.opening)
            for start in (starts := _starts(asked)):
                self._starts.setdefault(start, set()).add(asked.system)
            self._whole.setdefault(starts[-1], set()).add(asked.system)

    def __contains__(self, asked: Asked) -> bool:
        starts = _starts(asked)
        candidates = [self._starts.get(starts[-1]), *map(self._whole.get, starts)]
        return any(
            asked.system is None or asked.system in systems or None in systems
            for systems in candidates
            if systems
        )


def _starts(asked: Asked) -> list[int]:
    """A key for each of its beginnings, from the first turn alone to all of them."""
    keys = [asked.opening]
    for turn in asked.turns[1:]:
        keys.append(hash((keys[-1], turn)))
    return keys
