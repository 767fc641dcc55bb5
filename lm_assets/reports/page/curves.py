"""A run's curves, as the few hundred points that a chart can show."""

import math
from typing import Any

_POINTS = 400

Points = list[tuple[int, float | None]]


def curves(losses: dict[str, Any]) -> dict[str, Points]:
    """From a model's `losses.json`, by title."""
    unseen_endings = (name for name in losses if name.startswith("ending/") and not any(losses[name]))
    hidden = {"train", "validation", "ending/cut_off", *unseen_endings}  # `cut_off` has a curve already.
    others = {name: _thinned(values) for name, values in losses.items() if name not in hidden}
    validation = [(step, loss) for step, loss in losses["validation"] if loss is not None]
    if (
        "reward" in others
    ):  # Its training loss is noise around zero, and its validation loss a reward negated.
        rewards: Points = [(step, -loss) for step, loss in validation]
        leading = {"training reward": others.pop("reward"), "validation reward": rewards}
    else:
        leading = {"training loss": _thinned(losses["train"]), "validation loss": list(validation)}
    titled = leading | {f"training {name.replace('_', ' ')}": points for name, points in others.items()}
    return {title: points for title, points in titled.items() if points}


def _thinned(values: list[float | None]) -> Points:
    """The mean of each stretch of steps, at its last step."""
    size, points = math.ceil(len(values) / _POINTS) or 1, Points()
    for start in range(0, len(values), size):
        known = [value for value in values[start : start + size] if value is not None]
        points.append((min(start + size, len(values)), sum(known) / len(known) if known else None))
    return points
