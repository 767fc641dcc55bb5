"""The arithmetic in each part of a training run, as floating-point operations."""

import math
from dataclasses import dataclass
from typing import Any

from lm_assets.data.dataset.order import Budget
from lm_assets.models.hardware.costs import Shape, forward_operations, operations_per_token, svd_operations
from lm_assets.recipe.schema import Recipe
from lm_assets.training.optim.auto_rate import PROBE_BISECTIONS, PROBE_TOKENS
from lm_assets.training.optim.schedule import validated_steps

# Writing a token reads every weight and starts each layer's kernels, however few answers are being written.
_CPU_WEIGHTS_A_SECOND, _GPU_WEIGHTS_A_SECOND, _LAYER_SECONDS = 3e9, 5e11, 5e-4
_ANSWERS_AT_ONCE = 64
_HELD_OUT_ANSWER = 96


def answers_each(recipe: Recipe) -> int:
    """The number of answers that are trained on for each row."""
    return recipe.objective.generations if recipe.objective.type == "grpo" else 1


@dataclass(frozen=True)
class Workload:
    """A sampled answer counts as `objective.max_new_tokens` long."""

    recipe: Recipe
    budget: Budget
    shape: Shape
    teacher: Shape | None
    sizes: dict[str, Any]
    """The training set's metrics."""
    computed: float
    """The share of its tokens that shared prefixes leave."""
    answer: float
    """The tokens in a sampled answer, or 0."""
    gpu: bool
    recomputed: float = 0
    """How many more times, on average, a block runs forward in order to save memory."""
    rate: float = 0
    """Operations a second, by which waiting is counted as operations."""

    @property
    def length(self) -> float:
        """The tokens in a row, without what is sampled for it."""
        return self.sizes["tokens"] / self.sizes["train_examples"]

    def steps(self, done: int) -> float:
        recipe, (tokens, reach, targets) = self.recipe, self._row
        per_token = operations_per_token(self.shape, bool(recipe.adapter), reach, targets)
        # Each of these runs the model forward once more.
        passes = self.recomputed + bool(self.shape.experts and recipe.model.router_loss)
        objective = recipe.objective
        passes += objective.type == "kto" or (objective.type == "grpo" and bool(objective.beta))
        return self.budget.rows_after(done) * (tokens * per_token + passes * self._scored(self.shape))

    def teaching(self, done: int) -> float:
        return self.budget.rows_after(done) * self._scored(self.teacher)

    def sampling(self, done: int) -> float:
        steps = self.budget.steps - done
        return steps and steps * self._sampled(self.budget.rows_after(done) / steps)

    def validation(self, done: int, of_base: bool) -> float:
        if not (rows := self.sizes["validation_examples"]):
            return 0
        later = {step for step in validated_steps(self.budget) if step > done} | {self.budget.steps}
        passes = {"grpo": 0, "kto": 2}.get(self.recipe.objective.type, 1)
        once = self._held_out * (passes * self._scored(self.shape) + self._scored(self.teacher))
        shown = self._written(
            1, min(self.answer or self.length * self.sizes["trained_share"], _HELD_OUT_ANSWER)
        )
        return (len(later) + of_base) * (once + self._sampled(rows)) + (1 + of_base) * shown

    def rate_choice(self, done: int) -> float:
        if done or not (self.recipe.adapter and self.recipe.train.learning_rate == "auto"):
            return 0
        return (PROBE_BISECTIONS + 2) * PROBE_TOKENS * forward_operations(self.shape, PROBE_TOKENS, 0.5)

    def svd_pass(self) -> float:
        assert self.recipe.adapter
        eva = self.recipe.adapter.eva
        return svd_operations(self.shape, min(eva.tokens, self.sizes["tokens"]), self.length, eva.memory_gb)

    def reference_pass(self) -> float:
        rows = min(self.budget.total, self.budget.size) + self._held_out
        return rows * self._scored(self.shape) * (2 if self.recipe.objective.type == "kto" else 1)

    @property
    def _held_out(self) -> float:
        """As a number of training rows."""
        return self.sizes["validation_tokens"] / self.length

    @property
    def _row(self) -> tuple[float, float, float]:
        """The tokens that a row computes, how far they attend, and the head's runs for each of them."""
        if written := answers_each(self.recipe) * self.answer:
            return self.length + written, self.length + self.answer, written / (self.length + written)
        # The head runs for every target, and a branch attends to all of its trunk.
        computed = self.computed
        return self.length * computed, self.length * (2 - computed), self.sizes["trained_share"] / computed

    def _scored(self, shape: Shape | None) -> float:
        tokens, reach, targets = self._row
        return tokens * forward_operations(shape, reach, targets) if shape else 0

    def _sampled(self, rows: float) -> float:
        prompts = rows * self.length * forward_operations(self.shape, self.length, 0)
        return self.answer and prompts + self._written(rows * answers_each(self.recipe), self.answer)

    def _written(self, answers: float, tokens: float) -> float:
        shape, speed = self.shape, _GPU_WEIGHTS_A_SECOND if self.gpu else _CPU_WEIGHTS_A_SECOND
        wait = (shape.active + shape.in_head) / speed + shape.layers * _LAYER_SECONDS
        waiting = math.ceil(answers / _ANSWERS_AT_ONCE) * wait * self.rate
        return tokens * (waiting + answers * forward_operations(shape, 2 * self.length + tokens, 1))
