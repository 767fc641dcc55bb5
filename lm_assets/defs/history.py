"""The run history that a project's `dagster.yaml` names."""

import tempfile
from pathlib import Path
from typing import Any

from lm_assets.defs.internals import SqliteStorage
from lm_assets.store.atomic import publish_folder

_FOLDERS = ("history", "schedules")


class History(SqliteStorage):
    """Dagster's SQLite storage, whose databases are created atomically.

    Dagster creates its tables in place, one by one. Two first runs can collide there, and a run that is
    stopped there leaves a database that lacks tables for good.
    """

    @classmethod
    def from_config_value(cls, inst_data: Any, config_value: Any) -> "History":
        base = Path(config_value["base_dir"])
        if not all((base / name).exists() for name in _FOLDERS):
            _create(base)
        return cls(str(base), inst_data)


def _create(base: Path) -> None:
    base.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=base) as draft:
        SqliteStorage(draft).dispose()
        for name in _FOLDERS:
            try:
                publish_folder(Path(draft, name), base / name)
            except OSError:
                # A folder that holds anything cannot be replaced, so the first run's stays.
                if not (base / name).is_dir():
                    raise
