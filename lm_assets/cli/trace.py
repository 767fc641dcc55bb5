"""`lm-assets trace`."""

from typing import Any

from lm_assets.cli.terminal import print_json, say
from lm_assets.data.readers.splits import listed as some_of
from lm_assets.recipe.loader import sweep_won_by
from lm_assets.registry.opening import open_project
from lm_assets.registry.references import find_model
from lm_assets.reports.trace import Tracer
from lm_assets.store.tags import current_tags

_RANGES_SHOWN = 8
_STATES = {"current": "the current model", "earlier": "an earlier model", "removed": "no longer stored"}
_FILES = {"edited": "  (edited since)", "gone": "  (no longer there)"}


def run(subject: str, json: bool) -> None:
    store = open_project()
    named = subject in current_tags(store) or sweep_won_by(store.project, subject)
    models = Tracer(store).trace(find_model(store, subject).fingerprint if named else subject)
    if json:
        print_json(models)
    else:
        say("\n\n".join(map(_shown, models)) or f"No model has seen {subject}.")


def _shown(model: dict[str, Any]) -> str:
    lines = [
        f"{model['recipe']}/{model['asset']} {model['fingerprint']}: "
        f"{_STATES[model['state']]}, built {model['built']}"
    ]
    for file in model["files"]:
        lines.append(f"  {file['name']}  sha256 {file['sha256'][:12]}{_FILES.get(file['now'], '')}")
        if changed := file.get("changed_images"):
            lines.append(f"    images that have changed since: {some_of(changed, _RANGES_SHOWN)}")
        for key, label in (("trained_rows", "trained on"), ("validation_rows", "validated on")):
            if ranges := file.get(key):
                count = sum(last - first + 1 for first, last in ranges)
                listed = [f"{a}-{b}" if a < b else str(a) for a, b in ranges[:_RANGES_SHOWN]]
                more = ", ... (--json lists all)" if ranges[_RANGES_SHOWN:] else ""
                lines.append(f"    {label} {count:,} rows: {', '.join(listed)}{more}")
    lines += [f"  gave {asset} {fingerprint}" for asset, fingerprint in model["derived"].items()]
    if model["starts_from"]:
        lines.append("  starts from " + _shown(model["starts_from"]).replace("\n", "\n  "))
    for teacher in model.get("teachers", ()):
        files = teacher["answered"]
        did = "distilled from" if files is None else f"{', '.join(files) or 'other files'} answered by"
        lines.append(f"  {did} {teacher['name']}")
        if teacher["model"]:
            lines.append("    " + _shown(teacher["model"]).replace("\n", "\n    "))
    return "\n".join(lines)
