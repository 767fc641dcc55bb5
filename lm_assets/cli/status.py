"""`lm-assets status`."""

from dataclasses import asdict

from lm_assets.cli.terminal import print_json
from lm_assets.registry.opening import open_project
from lm_assets.reports.status import Status, status
from lm_assets.reports.tags import tag_entries, tag_table
from lm_assets.text_tables import aligned

# A stale model's reason names what changed in these.
_INPUTS = ("base_weights", "training_set", "svd_checkpoint", "reference_scores")


def run(json: bool) -> None:
    store = open_project()
    entries, tags = status(store), tag_entries(store)
    if json:
        return print_json({"assets": [asdict(entry) for entry in entries], "tags": tags})
    rows = [_row(row) for row in entries if row.asset not in _INPUTS or row.state not in ("built", "stale")]
    header = ["recipe", "asset", "state", "fingerprint", ""]
    print(aligned([header, *rows]) if rows else "Nothing has been built. To start: lm-assets build")
    if tags:
        print(f"\n{tag_table(tags)}")


def _row(entry: Status) -> list[str]:
    detail = " ".join(entry.reason.splitlines()) or (f"{entry.steps:,} steps" if entry.steps else "")
    return [entry.recipe or "-", entry.asset or "-", entry.state, (entry.fingerprint or "-")[:12], detail]
