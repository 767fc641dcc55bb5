"""How a teacher answers a source's prompts."""

from dataclasses import dataclass
from typing import Literal

from lm_assets.recipe.schema.section import Section, limits


@dataclass(frozen=True)
class Answers(Section):
    """What the teacher in `answered_by` is asked for, and which of its answers are trained on."""

    max_new_tokens: int = limits(1024, ge=1)
    """The longest answer, with its reasoning. One that is cut off is left out."""
    temperature: float | None = limits(None, ge=0)
    """Defaults to 0, which is greedy, or to 1 with several `samples`."""
    samples: int = limits(1, ge=1, le=256)
    """How many answers to request for each prompt."""
    reward: str | None = None
    """Filters the answers: a rule such as `gsm8k`, or your own as `file.py:function`."""
    min_reward: float = 1.0
    """An answer with a lower reward is left out."""
    keep: Literal["all", "best"] = "all"
    """`all` keeps each answer that reaches `min_reward`; `best` keeps only the best one for each prompt."""
