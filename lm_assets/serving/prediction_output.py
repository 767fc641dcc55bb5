"""The output file of `predict`, which replaces only bytes that it wrote, for rows that it writes again."""

import errno
import json
import shutil
import stat
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from filelock import FileLock, Timeout

from lm_assets.errors import UserError
from lm_assets.serving.prompt_file import PromptFile
from lm_assets.store.atomic import sync
from lm_assets.store.hashing import hash_file, hash_value
from lm_assets.store.versioned_json import read_document, write_document

_ORIGIN = "origin.json"
_OURS = (
    "prediction",
    "prediction_reasoning",
    "prediction_tool_calls",
    "prediction_confidence",
    "prediction_error",
)
_NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def input_fields(row: dict[str, Any]) -> dict[str, Any]:
    """A row without the fields that `predict` writes."""
    names = list(row)  # A `confidence` that `predict` wrote comes after its `prediction`.
    written = names[names.index("prediction") :] if "prediction" in row else []
    ours = (*_OURS, "confidence") if "confidence" in written else _OURS
    return {key: value for key, value in row.items() if key not in ours}


@dataclass(frozen=True)
class Output:
    """The output file, which appears only when it is complete. A hidden folder has the answers so far."""

    path: Path
    origin: dict[str, Any]
    """The model and the options."""
    overwrite: bool

    @property
    def folder(self) -> Path:
        return self.path.with_name(f".{self.path.name}.resume")

    def check(self, file: PromptFile) -> None:
        """Refuses, before any time is spent on answers, to replace a file that holds anything else."""
        path = self.path
        if path.exists() and (path.samefile(file.path) or not path.is_file()):
            raise UserError(
                f"--output: {path} is {'the input' if path.is_file() else 'no file'}; name another."
            )
        if self._may_be_replaced:
            return
        if not (origin := read_document(self.folder / _ORIGIN)):
            raise self._refusal("exists")
        if "sha256" in origin and hash_file(path) not in origin["sha256"]:
            raise self._refusal("has been changed since `predict` wrote it")
        if others := [
            key for key in {**self.origin, "schema": None} if origin.get(key) != self.origin.get(key)
        ]:
            raise self._refusal(f"holds predictions with another {' and '.join(others)}")
        if lost := self._answered_rows() - Counter(hash_value(input_fields(row.fields)) for row in file):
            raise self._refusal(
                f"holds predictions for another input file: {file.path} lacks {lost.total():,} of its rows"
            )

    @contextmanager
    def writing(self) -> Iterator[TextIO]:
        """Gives a draft, which takes the file's place and its permissions if the context ends well."""
        draft = self.folder / "draft"
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with FileLock(self.folder / "lock", blocking=False):
                draft.unlink(missing_ok=True)
                try:
                    with draft.open("w", encoding="utf-8") as out:
                        self._copy_permissions(draft)
                        yield out
                    self._publish(draft)
                finally:
                    draft.unlink(missing_ok=True)
        except Timeout:
            raise UserError(f"Another `lm-assets predict` is writing {self.path}; wait for it.") from None
        except OSError as error:
            if error.errno not in _NO_SPACE:
                raise
            raise UserError(
                f"{self.path} cannot be written, since its disk is full ({error.strerror}). Free some space "
                "there, and run the same command again; the answers saved so far are reused."
            ) from None

    @property
    def _may_be_replaced(self) -> bool:
        return self.overwrite or not (self.path.exists() and self.path.stat().st_size)

    def _answered_rows(self) -> Counter[str]:
        """The input's rows that the file has a prediction for, by hash."""
        with self.path.open("rb") as lines, suppress(ValueError, LookupError, TypeError):
            rows = (row for row in map(json.loads, lines) if row["prediction"] is not None)
            return Counter(hash_value(input_fields(row)) for row in rows)
        raise self._refusal("has been changed since `predict` wrote it")

    def _copy_permissions(self, draft: Path) -> None:
        with suppress(FileNotFoundError, PermissionError):  # Some file systems have no modes.
            shutil.copymode(self.path, draft)
            if not (before := self.path.stat()).st_mode & (stat.S_IRGRP | stat.S_IROTH):
                self.folder.chmod(stat.S_IRWXU)  # The saved answers are as private as the file.
            shutil.chown(draft, group=before.st_gid)

    def _publish(self, draft: Path) -> None:
        sync(draft)
        written = (read_document(self.folder / _ORIGIN) or {}).get("sha256", ())
        replaced = [] if self._may_be_replaced else [hash_file(self.path)]
        # It may have been edited meanwhile. Where no hash vouches for it, it must be a part of the draft.
        if replaced and replaced[0] not in written and not _starts_with(draft, self.path):
            raise self._refusal("is not as `predict` would write it, and may have been corrected")
        self._copy_permissions(draft)
        # A kill may leave either file in place, so both hashes are recorded until the new one is there.
        write_document(self.folder / _ORIGIN, self.origin | {"sha256": [new := hash_file(draft), *replaced]})
        draft.replace(self.path)
        write_document(self.folder / _ORIGIN, self.origin | {"sha256": [new]})

    def _refusal(self, problem: str) -> UserError:
        return UserError(f"{self.path} {problem}; name another --output, or add --overwrite.")


def _starts_with(path: Path, start: Path) -> bool:
    with path.open("rb") as lines, start.open("rb") as expected:
        return all(line == lines.readline() for line in expected)
