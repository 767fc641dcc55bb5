"""A recipe that is being converted, and a record of what became of each key of the peer's config."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from lm_assets.recipe import peer_keys
from lm_assets.recipe.peer_keys import Support
from lm_assets.recipe.peers.config import Key


class Note(NamedTuple):
    support: Support
    key: str
    reason: str


class Conversion:
    """Collects the recipe's values. A peer's key is handled once it is used or noted, not when it is read."""

    def __init__(self, peer: str, config: Key, file: Path, project: Path) -> None:
        self.peer, self.config, self.project = peer, config, project
        self.values: dict[str, Any] = {}
        """The recipe's values, by dotted key."""
        self.origins: dict[str, list[str]] = {}
        self.notes: list[Note] = []
        self.files: dict[str, str] = {}
        """What the recipe needs beside it, by path in the project."""
        self.missing: list[str] = []
        self.read = [config]
        """The config, and the entries of other files that it names."""
        self._handled: set[str] = set()
        self._bases = [Path.cwd(), *file.absolute().parents, project]

    def put(self, ours: str, value: Any, *origins: Key) -> None:
        if value is not None:
            self.values[ours] = value
            self.credit(ours, *origins)
            self.use(*origins)

    def credit(self, ours: str, *origins: Key) -> None:
        self.origins.setdefault(ours, []).extend(key.name for key in origins if key.given)

    def use(self, *keys: Key) -> None:
        self._handled.update(key.name for key in keys if key.given)

    def theirs(self, ours: str, within: Key | None = None) -> Key:
        """The peer's key for one of ours. It has the same name, unless `peer_keys.SAME` gives another."""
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

    def note(self, support: Support, key: Key, reason: str) -> None:
        self.notes.append(Note(support, key.name, reason))
        self.use(key)

    def cannot(self, key: Key, reason: str) -> None:
        self.note(Support.CANNOT, key, reason)

    def differs(self, key: Key, reason: str) -> None:
        self.note(Support.NO_EQUIVALENT, key, reason)

    def needless(self, reason: str, *keys: Key) -> None:
        for key in keys:
            if key.given:
                self.note(Support.NOT_NEEDED, key, reason)

    def find(self, written: str) -> Path | None:
        """Finds a path of the config, relative to the working directory or to a folder above the config."""
        fixed = re.sub(r"[^/]*[*?].*", "", os.path.expanduser(written)) or "."
        base = next((base for base in self._bases if os.path.exists(base / fixed)), None)
        return base / os.path.expanduser(written) if base else None

    def path(self, written: str) -> str:
        """A path of the config, as the recipe must write it: relative to the project, or absolute."""
        existing = self.find(written)
        absolute = Path(os.path.abspath(existing or os.path.expanduser(written)))
        project = os.path.abspath(self.project)
        shown = str(absolute.relative_to(project) if absolute.is_relative_to(project) else absolute)
        if not existing:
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
        for root, leaf in [(entry, leaf) for entry in self.read for leaf in entry.leaves()]:
            parts = leaf.name.split(".")
            if not any(".".join(parts[: end + 1]) in self._handled for end in range(len(parts))):
                within = re.sub(r".*\.\d+\.", "", leaf.name.removeprefix(root.name))
                self.note(*_classify(leaf, within.lstrip(".").split(".")))


def _classify(leaf: Key, parts: list[str]) -> tuple[Support, Key, str]:
    """Explains an unhandled key by the first known part of its name, counted from its dataset's entry."""
    if not leaf.given:
        return Support.NOT_NEEDED, leaf, "empty"
    for part in parts:
        known = peer_keys.without_equivalent(part)
        if ours := peer_keys.equivalent(part):
            known = Support.NO_EQUIVALENT, f"not carried over; the nearest is {ours}"
        if not known:
            continue
        if not leaf and part == parts[-1] and known[0] != Support.NOT_NEEDED:
            return Support.NOT_NEEDED, leaf, "switched off"
        return known[0], leaf, known[1]
    return Support.NO_EQUIVALENT, leaf, "not known here"
