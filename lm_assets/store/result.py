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
SAMPLES = "samples.jsonl"
"""A run's sampled answers. They hold its data, so they go into no other result or upload."""
OUTPUT_REQUEST = "output_request.json"
"""In an export: the fields of a request that hold another server to the model's `output`."""
ROW_LOSSES = "row_losses.npy"
"""The loss of each visit to a training example. It has no text, and is of use only beside the store."""
CARD = "README.md"
"""A model card is the user's to edit, since nothing is built from it."""


class Damaged(UserError):
    """A result that proved damaged as it was fetched. It has been withdrawn, so it can be built again."""


@dataclass(frozen=True)
class Result:
    location: Path
    """Where its files are, or will be once they are fetched."""
    manifest: dict[str, Any]
    fetch: Callable[[], None] | None = field(default=None, compare=False, repr=False)
    read_private: Callable[[], Any] | None = field(default=None, compare=False, repr=False)
    altered: tuple[str, ...] = field(default=(), compare=False)
    """Files that have changed since it was built, none of which calls for a build."""

    @cached_property
    def path(self) -> Path:
        if self.fetch:
            self.fetch()
        return self.location

    @cached_property
    def metrics(self) -> Any:
        """A dictionary, of the type that its kind of asset declares."""
        private = self.read_private() if self.read_private else None
        return self.manifest["metrics"] | (private or {}).get("metrics", {})

    @property
    def fingerprint(self) -> str:
        return self.manifest["fingerprint"]


def signed(manifest: dict[str, Any]) -> dict[str, Any]:
    rest = {key: value for key, value in manifest.items() if key != "hash"}
    return rest | {"hash": hash_value(rest)}


def sound_manifest(manifest: Any, fingerprint: str) -> bool:
    """Also refuses a file name that would lead out of the result's folder."""
    if not (isinstance(manifest, dict) and isinstance(manifest.get("files"), dict)):
        return False
    return (
        manifest.get("fingerprint") == fingerprint
        and manifest.get("hash") in (None, signed(manifest)["hash"])  # It is optional in this format.
        and not any(re.search(r"(^|/)(\.\.)?(/|$)", name) for name in manifest["files"])
    )
