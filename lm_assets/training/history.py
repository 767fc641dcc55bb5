"""What a run has done so far. It is saved with each checkpoint, and becomes the result's metrics."""

import math
from dataclasses import dataclass, field
from typing import Any

from lm_assets.recipe.schema import Train


@dataclass
class History:
    micro_batch_tokens: int
    losses: list[float] = field(default_factory=list)
    """One for each step done."""
    validations: list[tuple[int, float]] = field(default_factory=list)
    base_val_loss: float | None = None
    answer_before: str | None = None
    tokens: int = 0
    trained_tokens: int = 0
    timed_tokens: int = 0
    timed_seconds: float = 0.0

    @property
    def step(self) -> int:
        return len(self.losses)

    @property
    def best(self) -> tuple[int, float]:
        return min(self.validations, key=lambda entry: entry[1])

    def out_of_patience(self, train: Train) -> bool:
        worse = [step for step, _ in self.validations if step > self.best[0]] if train.patience else []
        return len(worse) >= (train.patience or math.inf)

    def metrics(self, train: Train) -> dict[str, Any]:
        recent = self.losses[-max(1, self.step // 10) :]
        metrics = {
            "steps": self.step,
            "first_loss": self.losses[0],
            "train_loss": sum(recent) / len(recent),
            "tokens": self.tokens,
            "trained_tokens": self.trained_tokens,
            "tokens_per_second": self.timed_tokens / self.timed_seconds,
        }
        if self.validations and self.base_val_loss is not None:
            step, loss = self.best if train.keep_best else self.validations[-1]
            metrics |= {
                "base_val_loss": self.base_val_loss,
                "val_loss": loss,
                "base_val_perplexity": perplexity(self.base_val_loss),
                "val_perplexity": perplexity(loss),
                "result_step": step,
            }
        return metrics


def perplexity(loss: float) -> float:
    return math.exp(min(loss, 700))
