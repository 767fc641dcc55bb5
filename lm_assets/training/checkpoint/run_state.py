"""What a run has done so far. It is saved with each checkpoint, and becomes the result's metrics."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field, replace

from lm_assets.recipe.schema import Train


@dataclass
class RunState:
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
    loss_scale: float | None = None
    """Only a run in fp16 has one."""
    steps_at_scale: int = 0
    figures: list[dict[str, float]] = field(default_factory=list)
    """What the objective reported beside the loss, for each step where it reported anything."""
    validation_figures: dict[str, dict[str, float]] = field(default_factory=dict)
    """The same for each validation, by its step. The base's is step 0."""
    computed_tokens: int = 0
    sharing: bool = False
    """Whether equal leading tokens are computed once, in prefix trees."""
    chosen_rate: float | None = None
    """The rate that `learning_rate: auto` chose."""
    memory_limit: float | None = None
    """The bytes that its savings were chosen for."""

    @property
    def step(self) -> int:
        return len(self.losses)

    @property
    def best(self) -> tuple[int, float]:
        return min(self.validations, key=lambda entry: entry[1])

    def with_validations(self, steps: Collection[int]) -> "RunState":
        """A copy that has only the validations of these steps, and that of the base."""
        kept = {0, *steps}
        figures = {step: values for step, values in self.validation_figures.items() if int(step) in kept}
        validations = [entry for entry in self.validations if entry[0] in kept]
        return replace(self, validations=validations, validation_figures=figures)

    def out_of_patience(self, train: Train) -> bool:
        worse = [step for step, _ in self.validations if step > self.best[0]] if train.patience else []
        return len(worse) >= (train.patience or math.inf)

    @property
    def train_loss(self) -> float:
        return self.recent_mean(self.losses)

    @property
    def curves(self) -> dict[str, list[float | None]]:
        """Each of the objective's figures at every step."""
        names = dict.fromkeys(name for step in self.figures for name in step)
        return {name: [step.get(name) for step in self.figures] for name in names}

    def recent_mean(self, values: list[float]) -> float:
        """The mean of the values from the last tenth of the run."""
        recent = values[-max(1, self.step // 10) :]
        return sum(recent) / len(recent)
