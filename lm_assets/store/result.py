"""One built result: a folder that never changes, and its manifest."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from lm_assets.errors import UserError
from lm_assets.store.hashing import hash_value

MANIFEST = "manifest.json"


class Damaged(UserError):
    """A result that proved damaged as it was fetched. It has been withdrawn, so it can be built again."""


@dataclass(frozen=True)
class Result:
    location: Path
    """Where its files are, or will be once they are fetched."""
    manifest: dict[str, Any]
    fetch: Callable[[], None] | None = field(default=None, compare=False, repr=False)

    @cached_property
    def path(self) -> Path:
        if self.fetch:
            self.fetch()
        return self.location

    @property
    def metrics(self) -> dict[str, Any]:
        return self.manifest["metrics"]

    @property
    def fingerprint(self) -> str:
        return self.manifest["fingerprint"]


def sound_manifest(manifest: Any, fingerprint: str) -> bool:
    """Also refuses a file name that would lead out of the result's folder."""
    if not (isinstance(manifest, dict) and isinstance(manifest.get("files"), dict)):
        return False
    rest = {key: value for key, value in manifest.items() if key != "hash"}
    return (
        manifest.get("fingerprint") == fingerprint
        and manifest.get("hash") in (None, hash_value(rest))  # It is optional in this format.
        and not any(re.search(r"(^|/)(\.\.)?(/|$)", name) for name in manifest["files"])
    )
