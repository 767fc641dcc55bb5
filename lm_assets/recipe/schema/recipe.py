"""A recipe, with all of its sections."""

from dataclasses import dataclass, field
from typing import Any, Literal

from lm_assets.recipe.schema.adapter import Adapter
from lm_assets.recipe.schema.data import Data
from lm_assets.recipe.schema.evaluation import Evaluation
from lm_assets.recipe.schema.export import Gguf, Hub, Merged
from lm_assets.recipe.schema.halving import Halving
from lm_assets.recipe.schema.images import Images
from lm_assets.recipe.schema.model import Model
from lm_assets.recipe.schema.objective import JUDGE, Objective
from lm_assets.recipe.schema.output import Output
from lm_assets.recipe.schema.section import Section
from lm_assets.recipe.schema.train import Tracking, Train


@dataclass(frozen=True)
class Recipe(Section):
    """An lm_assets recipe."""

    model: Model
    data: Data
    images: Images | None = None
    output: Output | None = None
    adapter: Adapter | None = Adapter()
    """`null` trains every weight."""
    objective: Objective = Objective()
    train: Train = Train()
    tracking: Tracking = Tracking()
    evaluation: tuple[Evaluation, ...] = ()
    """How the result is scored. Defaults to the validation split, by the metric that suits the recipe."""
    merged: Merged = Merged()
    gguf: Gguf = Gguf()
    hub: Hub | None = None
    """Gives the recipe a `hub_upload` asset."""
    sweep: dict[str, Any] = field(default_factory=dict)
    """Dotted keys, each with a list of values. Every combination becomes a variant, with its own assets."""
    halving: Halving | None = None
    """Makes this file's `sweep` stop its worse variants early. Set it to `true`, or give the keys below."""
    retrain: bool = False
    """Lets the sensor retrain when the data changes. Otherwise the model only shows as stale."""
    extends: str | None = None
    """A preset or another recipe, whose settings this one overrides."""
    version: Literal[1, 2] = 2
    """The format of this file. It can be left out, since both formats mean the same."""

    @property
    def result_asset(self) -> str:
        return "lora_adapter" if self.adapter else "trained_model"

    @property
    def trains_vision(self) -> bool:
        return bool(self.images and self.images.train != "none")

    @property
    def evaluations(self) -> tuple[Evaluation, ...]:
        objective = self.objective
        usual = [Evaluation(metric="preference" if objective.compares else "loss")]
        if self.output:
            usual = [Evaluation(metric=self.output.metric)]
        if objective.samples:  # A prompt has no loss, so only a reward can score it.
            rules_first = sorted(objective.rewards, key=lambda name: (name == JUDGE, ":" in name))
            usual = [
                Evaluation(
                    metric=metric,
                    max_new_tokens=objective.max_new_tokens,
                    **(objective.judge_keys if metric == JUDGE else {}),
                )
                for metric in (["environment"] if objective.has_tools else rules_first)
            ]
        return self.evaluation or (tuple(usual[:1]) if self.data.validation else ())

    @property
    def has_thresholds(self) -> bool:
        return any(e.no_worse_than_base or {e.at_least, e.at_most} != {None} for e in self.evaluation)
