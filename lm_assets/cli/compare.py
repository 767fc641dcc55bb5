"""`lm-assets compare`."""

import sys
from dataclasses import asdict
from json import dumps
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from lm_assets.errors import UserError
from lm_assets.reports.comparison import Compared, compare
from lm_assets.store.shared import open_store
from lm_assets.text_tables import aligned


def run(recipes: list[str], plot: Path, json: bool) -> None:
    models = compare(open_store(Path.cwd()), recipes)
    if json:
        print(dumps([asdict(model) for model in models], indent=2))
    else:
        rows = [{"recipe": model.recipe} | model.settings | model.metrics for model in models]
        header = list(dict.fromkeys(key for row in rows for key in row))
        print(aligned([header, *([_cell(row.get(key)) for key in header] for row in rows)]))
    groups: dict[str | None, list[str]] = {}
    for model in models:
        groups.setdefault(model.validation_rows, []).append(model.recipe)
    if len(alike := [", ".join(names) for rows, names in groups.items() if rows]) > 1:
        print(
            f"\nThese were validated on different rows, so their losses cannot be compared: "
            f"{' | '.join(alike)}. Give them one file as `data.validation`.",
            file=sys.stderr if json else sys.stdout,
        )
    plot.parent.mkdir(parents=True, exist_ok=True)
    try:
        _figure(models).savefig(plot, dpi=110)
    except ValueError:
        raise UserError(f"--plot: {plot} is no type of picture; end it in .png, .svg or .pdf.") from None
    print(f"\nThe curves are in {plot}", file=sys.stderr)


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 100 else f"{value:.5g}"
    return "-" if value is None else value if isinstance(value, str) else dumps(value)


def _figure(models: list[Compared]) -> Figure:
    """Runs that differ only in their seed share a colour, and their training curves are averaged."""
    groups: dict[str, list[Compared]] = {}
    seeded = "train.seed" in models[0].settings and len(models[0].settings) > 1
    for model in models:
        others = dumps({key: value for key, value in model.settings.items() if key != "train.seed"})
        groups.setdefault(others if seeded else model.recipe, []).append(model)
    figure = Figure(figsize=(11, max(4, 0.25 * len(groups))), layout="constrained")
    curves, ends = figure.subplots(1, 2, width_ratios=[3, 2])
    for place, own in enumerate(groups.values()):
        steps, colour = min(len(model.losses["train"]) for model in own), f"C{place}"
        mean = np.mean([model.losses["train"][:steps] for model in own], 0)
        curves.plot(range(1, steps + 1), mean, color=colour)
        finals = [model.metrics["val_loss"] for model in own if "val_loss" in model.metrics]
        ends.plot(finals, [place] * len(finals), "o", color=colour)
    ends.set_yticks(range(len(groups)), [_shared_name(own) for own in groups.values()])
    for place, label in enumerate(ends.get_yticklabels()):
        label.set_color(f"C{place}")
    ends.invert_yaxis()
    ends.set(xlabel="validation loss")
    curves.set(xlabel="step", ylabel="training loss")
    for axes in (curves, ends):
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def _shared_name(models: list[Compared]) -> str:
    parts = [model.recipe.split("-") for model in models]
    shared = [part for part in parts[0] if all(part in own for own in parts)]
    return "-".join(shared) or ", ".join(model.recipe for model in models)
