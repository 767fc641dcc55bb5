"""Pictures of a result, as Markdown. A chart has its image inside it, since Dagster has no type for one."""

import base64
import io
import re
from typing import Any

from lm_assets.engine.kind import Shown
from lm_assets.progress import printable
from lm_assets.text_tables import fenced

_BLUE, _ORANGE = "#4f43dd", "#e8710a"


def sample_metadata(stretches: list[tuple[str, bool]] | None) -> dict[str, Any]:
    return {"sample": Shown("md", marked_markdown(stretches))} if stretches else {}


def marked_markdown(stretches: list[tuple[str, bool]]) -> str:
    """A diff block: the user's text stays text inside it, and trained stretches are marked with +."""
    lines = [
        f"{'+' if trained else ' '} {line}"
        for text, trained in stretches
        for line in printable(text).replace("\n", "↵\n").removesuffix("\n").split("\n")
    ]
    return "Lines marked + are trained on.\n\n" + fenced("\n".join(lines), "diff")


def loss_curve(losses: dict[str, Any]) -> Shown:
    axes = _axes("step", "loss")
    axes.plot(range(1, len(losses["train"]) + 1), losses["train"], color=_BLUE, label="training")
    if losses["validation"]:
        axes.plot(*zip(*losses["validation"], strict=True), "o", color=_ORANGE, label="validation")
    axes.legend(frameon=False)
    return _markdown(axes, "Loss curve")


def figure_curve(name: str, values: list[float | None]) -> Shown:
    axes = _axes("step", name)
    axes.plot(range(1, len(values) + 1), values, color=_BLUE)
    return _markdown(axes, f"{name.capitalize()} at each step")


def rank_map(ranks: dict[str, int]) -> Shown:
    places = {}
    for name, rank in ranks.items():
        match = re.fullmatch(r".*?\.(\d+)\.(.*)", name)
        places[(match[2], int(match[1])) if match else (name, 0)] = rank
    kinds = list(dict.fromkeys(kind for kind, _ in places))
    depth = max(layer for _, layer in places) + 1
    axes = _axes("layer", "")
    grid = [[places.get((kind, layer), float("nan")) for layer in range(depth)] for kind in kinds]
    bar = axes.figure.colorbar(axes.imshow(grid, aspect="auto", cmap="Purples", vmin=0), label="rank")
    bar.ax.yaxis.get_major_locator().set_params(integer=True)
    axes.set_yticks(range(len(kinds)), kinds)
    return _markdown(axes, "Rank of each layer")


def length_histogram(histogram: dict[str, Any], max_length: int) -> Shown:
    axes = _axes("tokens in a record", "records")
    axes.stairs(histogram["counts"], histogram["edges"], fill=True, color=_BLUE)
    if histogram["edges"][-1] > max_length:
        axes.axvline(max_length, color=_ORANGE, label="max_length")
        axes.legend(frameon=False)
    return _markdown(axes, "Token lengths")


def embedded(png: bytes, title: str) -> Shown:
    return Shown("md", f"![{title}](data:image/png;base64,{base64.b64encode(png).decode()})")


def _axes(across: str, up: str) -> Any:
    """What runs across is counted, so its ticks are whole numbers."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    axes = Figure(figsize=(6.4, 3), layout="constrained").subplots()
    axes.set(xlabel=across, ylabel=up)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _markdown(axes: Any, title: str) -> Shown:
    image = io.BytesIO()
    axes.figure.savefig(image, format="png", dpi=100)
    return embedded(image.getvalue(), title)
