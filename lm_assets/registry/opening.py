"""Opens a project's store for a command."""

from pathlib import Path

from lm_assets.migrations.run_records import add_missing_records
from lm_assets.migrations.server_replies import copy_server_replies
from lm_assets.store.shared import open_store
from lm_assets.store.store import Store


def open_project(project: str | Path = ".") -> Store:
    """Whatever an earlier release left unwritten is added first, unless the store is read-only."""
    store = open_store(Path(project).resolve())
    add_missing_records(store)
    copy_server_replies(store)
    return store
