"""`lm-assets compare`."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from lm_assets.assets.sweep.comparison_figure import comparison_figure
from lm_assets.assets.sweep.side_by_side import incomparable, table
from lm_assets.cli.terminal import print_json, say, warn
from lm_assets.errors import UserError
from lm_assets.evaluation.review_text import tally
from lm_assets.registry.opening import open_project
from lm_assets.reports.comparison import Changes, compare
from lm_assets.text_tables import aligned

_FILES_LISTED = 10


def run(recipes: list[str], plot: Path, json: bool) -> None:
    compared = compare(open_project(), recipes)
    models = [model for model, _ in compared]
    if json:
        print_json([asdict(model) | asdict(changes) for model, changes in compared])
    else:
        print(aligned(table(models)))
        for model, changes in compared[1:]:
            if lines := _lines(changes, models[0].recipe, model.recipe, with_answers=len(compared) == 2):
                say("\n  ".join([f"\nFrom {models[0].recipe} to {model.recipe}:", *lines]))
        if 0 < len(unscored := [model.recipe for model in models if not model.scored_on]) < len(models):
            print(f"\nThese have no stored evaluation: {', '.join(unscored)}.")
    if warning := incomparable(models):
        (warn if json else say)(f"\n{warning}")
    plot.parent.mkdir(parents=True, exist_ok=True)
    try:
        comparison_figure(models).savefig(plot, dpi=110)
    except ValueError:
        raise UserError(f"--plot: {plot} is no type of picture; end it in .png, .svg or .pdf.") from None
    warn(f"\nThe curves are in {plot}")


def _lines(changes: Changes, old: str, new: str, with_answers: bool) -> list[str]:
    lines = [f"{change}." for change in changes.data_changes[:_FILES_LISTED]]
    if more := changes.data_changes[_FILES_LISTED:]:
        lines.append(f"{len(more):,} more files differ.")
    lines += [_difference(label, change) for label, change in changes.differences.items()]
    if with_answers and changes.answer_changes:
        lines += [f"Rows of {label}: {tally(counts)}" for label, counts in changes.answer_changes.items()]
        lines.append(f"To read them: lm-assets answers {new} --against {old}")
    return lines


def _difference(label: str, change: dict[str, Any]) -> str:
    low, high = change["low"], change["high"]
    line = f"{label} {change['score']}: {change['value']:+.4g} on {change['examples']:,} paired rows"
    if low is None:
        return f"{line}."
    return f"{line} (95% interval {low:+.4g} to {high:+.4g}){', which may be chance' * (low <= 0 <= high)}."
