"""The run history that a project's `dagster.yaml` names."""

import tempfile
from pathlib import Path

from dagster._core.storage.sqlite_storage import DagsterSqliteStorage, SqliteStorageConfig
from dagster._serdes import ConfigurableClassData

from lm_assets.store.atomic import publish_folder

_FOLDERS = ("history", "schedules")


class History(DagsterSqliteStorage):
    """Dagster's SQLite storage, whose databases appear whole or not at all.

    Dagster makes its tables in place, one by one. Two first runs collide there, and one that is stopped
    there leaves a database that lacks tables for good.
    """

    @classmethod
    def from_config_value(  # type: ignore[override]
        cls, inst_data: ConfigurableClassData, config_value: SqliteStorageConfig
    ) -> "History":
        base = Path(config_value["base_dir"])
        if not all((base / name).exists() for name in _FOLDERS):
            _create(base)
        return cls(str(base), inst_data)


def _create(base: Path) -> None:
    base.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=base) as draft:
        DagsterSqliteStorage(draft).dispose()
        for name in _FOLDERS:
            try:
                publish_folder(Path(draft, name), base / name)
            except OSError:
                # A folder that holds anything cannot be replaced, so the first run's stays.
                if not (base / name).is_dir():
                    raise
