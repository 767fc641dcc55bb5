"""Several models' training curves and validation figures: their reward or accuracy, or else their loss."""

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
    name = next((name for name in ("reward", "accuracy") if all(name in m.losses for m in models)), "loss")
    curve, final = "train" if name == "loss" else name, f"val_{name}"
    figure = Figure(figsize=(11, max(4, 0.25 * len(groups))), layout="constrained")
    curves, ends = figure.subplots(1, 2, width_ratios=[3, 2])
    for place, group in enumerate(groups.values()):
        steps, colour = min(len(model.losses[curve]) for model in group), f"C{place}"
        mean = np.array([model.losses[curve][:steps] for model in group], float).mean(0)
        curves.plot(range(1, steps + 1), mean, color=colour)
        finals = [model.metrics[final] for model in group if final in model.metrics]
        ends.plot(finals, [place] * len(finals), "o", color=colour)
    ends.set_yticks(range(len(groups)), [_shared_name(group) for group in groups.values()])
    for place, label in enumerate(ends.get_yticklabels()):
        label.set_color(f"C{place}")
    ends.invert_yaxis()
    ends.set(xlabel=f"validation {name}")
    curves.set(xlabel="step", ylabel=f"training {name}")
    for axes in (curves, ends):
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def _shared_name(models: list[Compared]) -> str:
    parts = [model.recipe.split("-") for model in models]
    shared = [part for part in parts[0] if all(part in name for name in parts)]
    return "-".join(shared) or ", ".join(model.recipe for model in models)
