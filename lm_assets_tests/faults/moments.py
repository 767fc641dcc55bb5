"""Names the moments of a build, and draws the places of kills from those of an unbroken one."""

import re
from itertools import pairwise
from typing import NamedTuple

_BY_PATH = {
    "steps": r"^step ",
    "save": r"/(checkpoints|row_losses)/",
    "samples": r"/samples/",
    "replies": r"/replies/",
    "publishing": r"manifest\.json|/(results|outputs|spares)/",
    "history": r"/\.dagster/",
    "bookkeeping": r"/\.lm_assets/(?!drafts|activity|runs)",
}
_STAGE = re.compile(r"/(?:drafts|activity)/\.?(\w+)")
_RANDOM_SUFFIX = re.compile(r"\.[0-9a-f]{8}\b")


class Action(NamedTuple):
    time: float
    name: str = "launch"
    """What is about to be done, and to which file. It is the same in each project."""
    stage: str | None = None
    """The fingerprint of the result that was last worked on."""
    moment: str = "start"
    """The stage stands for all of its work that has no other name."""

    def followed_by(self, announced, time):
        name = _RANDOM_SUFFIX.sub("", announced)
        stage = match[1] if (match := _STAGE.search(name)) else self.stage
        named = (moment for moment, pattern in _BY_PATH.items() if re.search(pattern, name))
        return Action(time, name, stage, next(named, stage) if stage else "start")


class Aim(NamedTuple):
    place: int
    """Among the unbroken build's actions."""
    delay: float
    """With none, the kill comes before that action. Otherwise it comes after, and before the next."""
    alone: bool
    """The command is killed without its process group."""


class Timeline:
    def __init__(self, actions, assets):
        """Of an unbroken build. `assets` are by fingerprint."""
        self._actions, self._assets = actions, assets
        self._first, self.places, self._gaps = {}, {}, []
        for place, (action, following) in enumerate(pairwise(actions)):
            self._first.setdefault(action.name, place)
            self.places.setdefault(self.moment(action), []).append(place)
            self._gaps.append(following.time - action.time if action.moment == following.moment else 0)

    def moment(self, action):
        return self._assets.get(action.moment, action.moment)

    def reach(self, place, actions):
        """Takes a run's actions up to that place, or to the first beyond it if the run skips that part.

        Many actions repeat, and processes interleave them freely. So they are counted within the place's
        moment, from the last action before it that was new.
        """
        landmark = max(first for first in self._first.values() if first <= place)
        moment, passed = self._actions[place].moment, False
        left = sum(action.moment == moment for action in self._actions[landmark : place + 1])
        for action in actions:
            first = self._first.get(action.name, -1)
            passed |= first >= landmark
            left -= passed and action.moment == moment
            if not left or first > place:
                return True
        return False

    def aim(self, moment, chance):
        """Half of the kills come just before an action. The others come later, if its moment goes on."""
        places, alone = self.places[moment], chance.random() < 0.5
        place, share = chance.choice(places), max(chance.uniform(-1, 1), 0)
        return Aim(place, share * self._gaps[place], alone)
