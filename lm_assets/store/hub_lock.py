"""`lm_assets.lock`: the commit of each Hub model and dataset. It is committed with the recipes."""

import json
from collections.abc import Mapping
from pathlib import Path

from lm_assets.errors import UserError
from lm_assets.store.versioned_json import readable, write_document

FILE = "lm_assets.lock"

Reference = tuple[str, str]
"""`models` or `datasets`, and a repository with its branch or tag, as in `OWNER/NAME@main`."""


def reference_to(kind: str, repository: str, revision: str | None) -> Reference:
    return kind, f"{repository}@{revision or 'main'}"


def is_commit(revision: str | None) -> bool:
    return len(revision or "") == 40 and set(revision or "") <= set("0123456789abcdef")


def read_lock(project: Path) -> dict[Reference, str]:
    if not (path := project / FILE).exists():
        return {}
    try:
        sections = readable(json.loads(path.read_bytes()), FILE)
        commits = {
            (kind, name): commit
            for kind in ("models", "datasets")
            for name, commit in sections.get(kind, {}).items()
        }
        if all(map(is_commit, commits.values())):
            return commits
    except (ValueError, AttributeError, TypeError):
        pass
    raise UserError(
        f"{FILE}: is not a list of commits, as after a merge conflict. Restore it from version control, "
        "or delete it and run `lm-assets lock`."
    )


def write_lock(project: Path, commits: Mapping[Reference, str]) -> None:
    sections: dict[str, dict[str, str]] = {}
    for (kind, name), commit in sorted(commits.items()):
        sections.setdefault(kind, {})[name] = commit
    write_document(project / FILE, sections)
