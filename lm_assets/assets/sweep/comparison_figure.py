"""Several models' training curves and validation losses, in one picture."""

from json import dumps

import numpy as np
from matplotlib.figure import Figure

from lm_assets.assets.sweep.side_by_side import Compared


def comparison_figure(models: list[Compared]) -> Figure:
    """Runs that differ only in their seed share a colour, and their training curves are averaged."""
    groups: dict[str, list[Compared]] = {}
    seeded = "train.seed" in models[0].settings and len(models[0].settings) > 1
    for model in models:
        others = dumps({key: value for key, value in model.settings.items() if key != "train.seed"})
        groups.setdefault(others if seeded else model.recipe, []).append(model)
    figure = Figure(figsize=(11, max(4, 0.25 * len(groups))), layout="constrained")
    curves, ends = figure.subplots(1, 2, width_ratios=[3, 2])
    for place, group in enumerate(groups.values()):
        steps, colour = min(len(model.losses["train"]) for model in group), f"C{place}"
        mean = np.mean([model.losses["train"][:steps] for model in group], 0)
        curves.plot(range(1, steps + 1), mean, color=colour)
        finals = [model.metrics["val_loss"] for model in group if "val_loss" in model.metrics]
        ends.plot(finals, [place] * len(finals), "o", color=colour)
    ends.set_yticks(range(len(groups)), [_shared_name(group) for group in groups.values()])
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
    shared = [part for part in parts[0] if all(part in name for name in parts)]
    return "-".join(shared) or ", ".join(model.recipe for model in models)
