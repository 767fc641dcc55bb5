"""Tables and pictures of a result, as Markdown. A chart holds its image: Dagster has no type for one."""

import base64
import io
import re
from typing import Any

from lm_assets.engine.kind import Shown
from lm_assets.progress import printable
from lm_assets.reports.thumbnails import thumbnail_url
from lm_assets.text_tables import PAGE_WIDTH, fenced, paged_markdown, wrapped

_BLUE, _ORANGE = "#4f43dd", "#e8710a"


def as_markdown(shown: Shown) -> str | None:
    """None for a form that the UI has a type of its own for."""
    match shown:
        case Shown("md", text):
            return text
        case Shown("table", rows):
            return paged_markdown(rows)
        case Shown("tokens", stretches):
            return marked_markdown(stretches)
        case Shown("curves", (name, training, validation)):
            return _curves(name, training, validation)
        case Shown("histogram", (histogram, max_length)):
            return _length_histogram(histogram, max_length)
        case Shown("ranks", ranks):
            return _rank_map(ranks)
        case Shown("png", image):
            return _embedded(image, "Figure")
    return None


def marked_markdown(stretches: list[tuple[str, bool]]) -> str:
    """A diff block: the user's text stays text inside it, and trained stretches are marked with +."""
    lines = [
        f"{'+' if trained else ' '} {piece}"
        for text, trained in stretches
        for line in printable(text).replace("\n", "↵\n").removesuffix("\n").split("\n")
        for piece in wrapped(line, PAGE_WIDTH - 2)
    ]
    return "Lines marked + are trained on.\n\n" + fenced("\n".join(lines), "diff")


def pictures_markdown(pictures: list[bytes]) -> str:
    return " ".join(
        f"![Image {at}]({thumbnail_url(content, 'png')})" for at, content in enumerate(pictures, 1)
    )


def _curves(name: str, training: list[float | None], validation: list[tuple[int, float]]) -> str:
    axes = _axes("step", name)
    axes.plot(range(1, len(training) + 1), training, color=_BLUE, label="training")
    if validation:
        axes.plot(*zip(*validation, strict=True), "o", color=_ORANGE, label="validation")
    axes.legend(frameon=False)
    return _markdown(axes, f"{name.capitalize()} curve")


def _rank_map(ranks: dict[str, int]) -> str:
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


def _length_histogram(histogram: dict[str, Any], max_length: int) -> str:
    axes = _axes("tokens in a record", "records")
    axes.stairs(histogram["counts"], histogram["edges"], fill=True, color=_BLUE)
    if histogram["edges"][-1] > max_length:
        axes.axvline(max_length, color=_ORANGE, label="max_length")
        axes.legend(frameon=False)
    return _markdown(axes, "Token lengths")


def _embedded(png: bytes, title: str) -> str:
    return f"![{title}](data:image/png;base64,{base64.b64encode(png).decode()})"


def _axes(x_label: str, y_label: str) -> Any:
    """The x axis is a count, so its ticks are integers."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    axes = Figure(figsize=(6.4, 3), layout="constrained").subplots()
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _markdown(axes: Any, title: str) -> str:
    image = io.BytesIO()
    axes.figure.savefig(image, format="png", dpi=100)
    return _embedded(image.getvalue(), title)
