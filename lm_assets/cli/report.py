"""`lm-assets report`."""

import re
import webbrowser
from pathlib import Path

from lm_assets.cli.terminal import quieten_libraries, say, warn
from lm_assets.errors import UserError
from lm_assets.registry.opening import open_project
from lm_assets.reports.page.content import report_content
from lm_assets.reports.page.document import html_document
from lm_assets.reports.page.subject import report_subject
from lm_assets.store.atomic import aside

_LONGEST_NAME = 60


def run(refs: list[str], output: Path | None, in_browser: bool) -> None:
    store = open_project()
    name = re.sub(r"[^\w+-]", "_", "+".join(refs))[:_LONGEST_NAME] or "all"
    path = (output or store.project / "outputs" / "reports" / f"{name}.html").resolve()
    if path.is_dir() or (path.exists() and path.suffix.lower() not in (".html", ".htm")):
        raise UserError(f"--output: {path} exists, and is no HTML file; name one such as report.html.")
    quieten_libraries()
    document, draft = html_document(report_content(store, report_subject(store, refs), warn)), aside(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(document)
        draft.replace(path)
    except OSError as error:
        raise UserError(f"{path} cannot be written ({error.strerror}); choose another `--output`.") from None
    say(str(path))
    if in_browser and not webbrowser.open(path.as_uri()):
        warn("This machine has no browser. Copy the file to one that has; it needs nothing else.")
