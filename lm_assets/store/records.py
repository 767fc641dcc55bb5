"""What each recipe's assets are and have been. File names live here, since no fingerprint holds them."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from lm_assets.store.store import Store
from lm_assets.store.versioned_json import now, read_document, stamped, write_document

Record = dict[str, Any]


def last_builds(store: Store, recipe: str) -> dict[str, dict[str, Record]]:
    """Each asset's latest record, by partition ("" where it has none)."""
    return (read_document(_path(store, recipe, ".json")) or {}).get("assets", {})


def recorded_recipes(store: Store) -> list[str]:
    """Those that have since been renamed or deleted, too."""
    return sorted(path.stem for path in store.root.glob("builds/[!.]*.json"))


def record_builds(store: Store, recipe: str, records: list[Record]) -> None:
    if not store.writable:
        return
    with store.lock(f"builds-{recipe}"):
        assets = last_builds(store, recipe)
        new = [r for r in records if assets.get(r["asset"], {}).get(r["partition"]) != r]
        if not new:
            return
        for record in new:
            assets.setdefault(record["asset"], {})[record["partition"]] = record
        path = _path(store, recipe, ".history.jsonl")
        path.parent.mkdir(exist_ok=True)
        with path.open("a") as lines:
            # A kill may have cut the last line short, so these start on a new one.
            lines.write("\n" if lines.tell() else "")
            lines.writelines(json.dumps(stamped({"time": now()} | record)) + "\n" for record in new)
        write_document(_path(store, recipe, ".json"), {"assets": assets})


def all_builds(store: Store) -> Iterator[Record]:
    """Every record that a recipe's asset has had, with the `recipe`. Each recipe's are in order."""
    for path in sorted(store.root.glob("builds/*.history.jsonl")):
        with path.open("rb") as lines:
            for line in lines:
                with suppress(ValueError):
                    yield json.loads(line) | {"recipe": path.name.removesuffix(".history.jsonl")}


class History:
    """The records of all builds in this project folder. They outlive the results that they describe."""

    def __init__(self, store: Store) -> None:
        self.records = sorted(all_builds(store), key=lambda record: record["time"])
        self._latest = {(recipe, r["fingerprint"]): r for r in self.records for recipe in (r["recipe"], None)}

    def latest(self, fingerprint: str | None, recipe: str | None = None) -> Record:
        """A result's last record, that recipe's if it has one. Empty if there is none."""
        return self._latest.get((recipe, fingerprint)) or self._latest.get((None, fingerprint), {})

    def input(self, record: Record, name: str) -> Record:
        """The record of one of a result's inputs."""
        return self.latest(record.get("inputs", {}).get(name), record.get("recipe"))

    def recipes_of(self, fingerprint: str) -> list[str]:
        """The recipes that have given this result, the latest first."""
        return list(
            dict.fromkeys(r["recipe"] for r in reversed(self.records) if r["fingerprint"] == fingerprint)
        )


def _path(store: Store, recipe: str, suffix: str) -> Path:
    return store.root / "builds" / f"{recipe}{suffix}"
