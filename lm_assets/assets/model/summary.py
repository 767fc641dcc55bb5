"""The few lines that end a training run."""

from typing import cast

from lm_assets.progress import printable
from lm_assets.worker.metrics import TrainingMetrics

_SHOWN, _STEPS_NAMED = 300, 8


def training_summary(metrics: TrainingMetrics, trained: bool, targets_lost_share: float) -> list[str]:
    lines = [] if trained else ["Nothing has changed, so nothing was trained."]
    figures = cast(dict[str, float], metrics)
    name = "reward" if "train_reward" in figures else "loss"
    lines.append(
        f"{metrics['steps']:,} steps at {metrics['tokens_per_second']:,.0f} tokens/s, in "
        f"{metrics['peak_memory_gb']:.1f} GB. Training {name} {figures[f'train_{name}']:.4f}."
    )
    if targets_lost_share:
        lines.append(f"{targets_lost_share:.1%} of the data's targets were lost to `data.max_length`.")
    if "learning_rate" in metrics:
        lines.append(f"Learning rate: {metrics['learning_rate']:g}, chosen by `auto`")
    if "val_accuracy" in figures:
        lines.append(f"Held-out rows ranked rightly: {figures['val_accuracy']:.1%}")
    if "val_loss" in metrics and name == "loss":
        lines.append(
            f"Validation loss: {metrics['base_val_loss']:.4f} before, {metrics['val_loss']:.4f} after"
        )
    if "val_reward" in figures:
        lines.append(
            f"Held-out reward: {figures['base_val_reward']:.4g} before, {figures['val_reward']:.4g} after"
        )
    labels = {
        "prompt": "Held-out prompt",
        "reference": "Its reference",
        "before": "Answer before",
        "after": "Answer after",
    }
    for key, label in labels.items():
        if (text := cast(dict[str, str | None], metrics.get("held_out", {})).get(key)) is None:
            continue
        shown = printable(text.strip()).replace("\n", "\\n")
        shown = shown[-_SHOWN:] if key == "prompt" else shown[:_SHOWN]
        lines.append(f"{label + ':':<17}{shown}")
    lines += [f"{name}: {link}" for name, link in metrics["trackers"].items()]
    return lines


def kept_checkpoints(steps: list[int]) -> str:
    """`steps` has the newest first."""
    named = ", ".join(map(str, steps[:_STEPS_NAMED])) + (", ..." if steps[_STEPS_NAMED:] else "")
    return f"Kept checkpoints: step {named}. `train.stop_at_step` builds one as a model."
