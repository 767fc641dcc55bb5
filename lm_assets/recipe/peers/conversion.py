"""A recipe in the making, with an account of every key of the config that it comes from."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from lm_assets.recipe import peer_keys
from lm_assets.recipe.peer_keys import Verdict
from lm_assets.recipe.peers.config import Key


class Note(NamedTuple):
    verdict: Verdict
    key: str
    reason: str


class Conversion:
    """Reading a key settles nothing. One that is neither used nor noted is reported by `account`."""

    def __init__(self, peer: str, config: Key, file: Path, project: Path) -> None:
        self.peer, self.config, self.project = peer, config, project
        self.values: dict[str, Any] = {}
        """By dotted key."""
        self.origins: dict[str, list[str]] = {}
        self.notes: list[Note] = []
        self.files: dict[str, str] = {}
        """What the recipe needs beside it, by path in the project."""
        self.missing: list[str] = []
        self.read = [config]
        """The config, and the entries of other files that it names."""
        self._settled: set[str] = set()
        self._bases = [Path.cwd(), *file.absolute().parents, project]

    def put(self, ours: str, value: Any, *origins: Key) -> None:
        if value is not None:
            self.values[ours] = value
            self.credit(ours, *origins)
            self.use(*origins)

    def credit(self, ours: str, *origins: Key) -> None:
        self.origins.setdefault(ours, []).extend(key.name for key in origins if key.given)

    def use(self, *keys: Key) -> None:
        self._settled.update(key.name for key in keys if key.given)

    def theirs(self, ours: str, within: Key | None = None) -> Key:
        """The key that means the same as ours. One that is not in the table has our name."""
        names = peer_keys.SAME.get(ours, ours.rpartition(".")[2])
        return (self.config if within is None else within).first(names)

    def copy(
        self,
        ours: str,
        default: Any = None,
        read: Callable[[Key], Any] = Key.number,
        within: Key | None = None,
    ) -> None:
        key = self.theirs(ours, within)
        self.put(ours, read(key) if key.given else default, key)

    def note(self, verdict: Verdict, key: Key, reason: str) -> None:
        self.notes.append(Note(verdict, key.name, reason))
        self.use(key)

    def cannot(self, key: Key, reason: str) -> None:
        self.note(Verdict.CANNOT, key, reason)

    def differs(self, key: Key, reason: str) -> None:
        self.note(Verdict.NO_EQUIVALENT, key, reason)

    def needless(self, reason: str, *keys: Key) -> None:
        for key in keys:
            if key.given:
                self.note(Verdict.NOT_NEEDED, key, reason)

    def find(self, written: str) -> Path | None:
        """Peers start a path where they are run: most likely here, or in a folder that holds the config."""
        fixed = re.sub(r"[^/]*[*?].*", "", os.path.expanduser(written)) or "."
        base = next((base for base in self._bases if os.path.exists(base / fixed)), None)
        return base / os.path.expanduser(written) if base else None

    def path(self, written: str) -> str:
        """As the recipe must write it."""
        found = self.find(written)
        whole = Path(os.path.abspath(found or os.path.expanduser(written)))
        project = os.path.abspath(self.project)
        shown = str(whole.relative_to(project) if whole.is_relative_to(project) else whole)
        if not found:
            self.missing.append(shown)
        return shown

    def path_or_hub_id(self, key: Key) -> str | None:
        written = key.text().strip()
        if "://" in written:
            self.cannot(key, "a model is a Hub id or a folder, not an address")
            return None
        hub_id = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", written) and not self.find(written)
        return written if hub_id else self.path(written)

    def account(self) -> None:
        for root, leaf in [(own, leaf) for own in self.read for leaf in own.leaves()]:
            parts = leaf.name.split(".")
            if not any(".".join(parts[: end + 1]) in self._settled for end in range(len(parts))):
                within = re.sub(r".*\.\d+\.", "", leaf.name.removeprefix(root.name))
                self.note(*_verdict(leaf, within.lstrip(".").split(".")))


def _verdict(leaf: Key, parts: list[str]) -> tuple[Verdict, Key, str]:
    """By the outermost of `parts` that is known. They start inside the leaf's dataset, if it has one."""
    if not leaf.given:
        return Verdict.NOT_NEEDED, leaf, "empty"
    for part in parts:
        found = peer_keys.without_equivalent(part)
        if ours := peer_keys.equivalent(part):
            found = Verdict.NO_EQUIVALENT, f"not carried over; the nearest is {ours}"
        if not found:
            continue
        if not leaf and part == parts[-1] and found[0] != Verdict.NOT_NEEDED:
            return Verdict.NOT_NEEDED, leaf, "switched off"
        return found[0], leaf, found[1]
    return Verdict.NO_EQUIVALENT, leaf, "not known here"
