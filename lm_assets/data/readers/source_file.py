"""One file of a source, wherever it lies."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal
from urllib.parse import unquote_to_bytes

from lm_assets.data.readers import hub
from lm_assets.data.readers.objects import StoredObject
from lm_assets.recipe.schema import RowForm, Source


@dataclass(frozen=True)
class SourceFile:
    path: Path
    name: str
    """What messages and `inspect` call it: the path as seen from the project folder."""
    source: Source
    split: Literal["train", "validation"] | None
    excludes: bool = False
    stored: StoredObject | hub.HubFile | None = None
    """Where it is in object storage or on the Hub. `path` then gives only its type."""
    commit: str | None = None
    """The commit of the Hub dataset that it belongs to."""
    rows: RowForm = "answers"

    @property
    def partition(self) -> str:
        """The name, with what Dagster's selection syntax reserves percent-encoded."""
        return re.sub(
            r"[,\[\]|%\x00-\x1f\x7f\udc80-\udcff]|\.(?=\.\.)|^\s|\s$",
            lambda match: "".join(f"%{byte:02X}" for byte in os.fsencode(match[0])),
            self.name,
        )

    @property
    def portable(self) -> bool:
        """Whether a cluster's nodes can read it. They may have no way to the Hub, or no token for it."""
        return isinstance(self.stored, StoredObject)

    @property
    def identity(self) -> tuple[str | None, ...]:
        """A key that is equal for two entries that name the same file."""
        return (
            (self.name, self.commit)
            if self.stored or self.commit
            else (os.path.realpath(self.path), self.source.sheet)
        )


def partition_name(key: str) -> str:
    """The name of the file whose `SourceFile.partition` is `key`. Labels that users read show this."""
    return os.fsdecode(unquote_to_bytes(os.fsencode(key)))
