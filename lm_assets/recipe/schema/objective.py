"""What training minimizes."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from lm_assets.recipe.schema.section import Section, limits

RowForm = Literal["answers", "pairs", "thumbs"]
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
}


@dataclass(frozen=True)
class Objective(Section):
    """What training minimizes."""

    type: Literal["sft", "dpo", "ipo", "kto", "orpo", "simpo"] = "sft"
    """`sft` learns the data's answers, `kto` learns from thumbs, and the others from pairs."""
    beta: float | None = limits(None, ge=0)
    """The scale of the rewards, or for `orpo` the weight of the odds ratio. 0.1, or 2 for `simpo`."""
    gamma: float | None = limits(None, ge=0)
    """The margin that `simpo` asks for between the two rewards. Defaults to 0.55 times `beta`."""
    desirable_weight: float = limits(1.0, gt=0)
    """The weight of a good answer's loss in `kto`."""
    undesirable_weight: float = limits(1.0, gt=0)
    """The weight of a bad answer's loss in `kto`."""

    @property
    def rows(self) -> RowForm:
        return TYPES[self.type].rows

    @property
    def compares(self) -> bool:
        """Whether it learns from preferences."""
        return self.rows in ("pairs", "thumbs")

    @property
    def uses_reference_scores(self) -> bool:
        return TYPES[self.type].reference
