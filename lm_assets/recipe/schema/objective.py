"""What training minimizes."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from lm_assets.recipe.schema.named_model import NamedModel, recipe_of
from lm_assets.recipe.schema.section import Section, limits

RowForm = Literal["answers", "pairs", "thumbs", "prompts"]
"""How a source's rows are read. `thumbs` takes pairs too, as one good answer and one bad."""


class _Type(NamedTuple):
    rows: RowForm
    adapter_rate: float
    full_rate: float
    beta: float | None = None
    reference: bool = False


TYPES = {
    "sft": _Type("answers", 5e-4, 5e-5),
    "dpo": _Type("pairs", 2e-5, 1e-6, 0.1, reference=True),
    "ipo": _Type("pairs", 2e-5, 1e-6, 0.1, reference=True),
    "kto": _Type("thumbs", 2e-5, 1e-6, 0.1, reference=True),
    "orpo": _Type("pairs", 1e-4, 8e-6, 0.1),
    "simpo": _Type("pairs", 2e-5, 1e-6, 2.0),
    "grpo": _Type("prompts", 2e-5, 1e-6, 0.0),
    "distill": _Type("answers", 5e-4, 5e-5, 0.0),
}


@dataclass(frozen=True)
class Objective(Section):
    """What training minimizes."""

    type: Literal["sft", "dpo", "ipo", "kto", "orpo", "simpo", "grpo", "distill"] = "sft"
    """`sft` learns from the data's answers, `kto` from good and bad answers, `grpo` from rewards, `distill`
    from a teacher, and the others from preference pairs."""
    beta: float | None = limits(None, ge=0)
    """For preferences, it scales the rewards (in `orpo`, the odds ratio) and defaults to 0.1, or 2 for
    `simpo`. It is the weight of the KL in `grpo`, and the teacher's share of the mixture in `distill`; both
    default to 0."""
    gamma: float | None = limits(None, ge=0)
    """The margin that `simpo` asks for between the two rewards. Defaults to 0.55 times `beta`."""
    desirable_weight: float = limits(1.0, gt=0)
    """The weight of a good answer's loss in `kto`."""
    undesirable_weight: float = limits(1.0, gt=0)
    """The weight of a bad answer's loss in `kto`."""
    rewards: tuple[str, ...] = ()
    """For `grpo`: `exact_match`, `gsm8k`, `math`, `f1`, `rouge_l`, or your own as `file.py:function`."""
    reward_weights: tuple[float, ...] = ()
    """One for each of `rewards`. Each defaults to 1."""
    generations: int = limits(8, ge=2)
    """How many answers `grpo` samples for each prompt."""
    max_new_tokens: int = limits(256, ge=1)
    """The longest answer to sample."""
    temperature: float = limits(1.0, gt=0)
    """Divides the logits, in sampling and in the loss of `grpo` and `distill`."""
    scale_rewards: bool = True
    """Whether `grpo` divides an advantage by the standard deviation of its group's rewards."""
    normalize: Literal["tokens", "constant"] = "tokens"
    """`grpo` divides its loss by the step's answer tokens, or by its answers times `max_new_tokens`."""
    teacher: NamedModel | None = None
    """For `distill`: a Hub id, a folder or `{recipe: NAME}`, with the student's vocabulary."""
    on_policy: bool = False
    """Whether `distill` trains on answers that the student samples, instead of the data's answers."""

    @property
    def rows(self) -> RowForm:
        return "prompts" if self.type == "distill" and self.on_policy else TYPES[self.type].rows

    @property
    def samples(self) -> bool:
        """Whether the model writes the answers that it learns from."""
        return self.rows == "prompts"

    @property
    def teacher_recipe(self) -> str | None:
        return recipe_of(self.teacher)

    def idle_keys(self) -> dict[str, str]:
        """The keys of `grpo` and `distill` that it does not use, each with what it would need."""
        grpo, distill = "`objective.type: grpo`", "`objective.type: distill`"
        grouped = ("rewards", "reward_weights", "generations", "scale_rewards", "normalize")
        idle = dict.fromkeys(() if self.type == "grpo" else grouped, grpo)
        idle |= dict.fromkeys(() if self.type == "distill" else ("teacher", "on_policy"), distill)
        idle |= {} if self.type in ("grpo", "distill") else {"temperature": f"{grpo} or `distill`"}
        return idle | ({} if self.samples else {"max_new_tokens": f"{grpo}, or `distill` with `on_policy`"})

    @property
    def compares(self) -> bool:
        """Whether it learns from preferences."""
        return self.rows in ("pairs", "thumbs")

    @property
    def uses_reference_scores(self) -> bool:
        return TYPES[self.type].reference
