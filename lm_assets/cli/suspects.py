"""`lm-assets suspects`."""

from lm_assets.cli.row_lines import print_rows
from lm_assets.cli.terminal import quieten_libraries, warn
from lm_assets.registry.opening import open_project
from lm_assets.registry.references import find_model
from lm_assets.reports.suspects import answered_rows

_LEADING = 20


def run(ref: str, limit: int | None, json: bool) -> None:
    store, leading = open_project(), limit or _LEADING
    quieten_libraries()
    lines = answered_rows(store, find_model(store, ref), limit if json else leading, leading, warn)
    print_rows(lines, json)
    if len(lines) > leading:
        warn(f"Only the first {leading} rows have the model's `answer`; `--limit N` answers N.")
