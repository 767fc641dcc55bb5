"""How a teacher answers a source's prompts."""

from dataclasses import dataclass, field
from typing import Any, Literal

from lm_assets.recipe.schema.agent import AgentKeys
from lm_assets.recipe.schema.objective import RowForm
from lm_assets.recipe.schema.section import limits


@dataclass(frozen=True)
class Answers(AgentKeys):
    """What the teacher in `answered_by` is asked for, and which of its answers are trained on."""

    max_new_tokens: int = limits(1024, ge=1)
    """The longest answer, with its reasoning. One that is cut off is left out."""
    temperature: float | None = limits(None, ge=0)
    """Defaults to 0, which is greedy, or to 1 with several `samples`."""
    samples: int = limits(1, ge=1, le=256)
    """How many answers to request for each prompt."""
    sampler: dict[str, Any] | None = field(default=None, hash=False, repr=False)
    """A vLLM server that runs a local teacher, as `{url: ..., name: ...}`. By default, the worker does."""
    reward: str | None = None
    """Filters the answers: a rule such as `gsm8k`, or your own as `file.py:function`."""
    min_reward: float = 1.0
    """An answer with a lower reward is left out."""
    keep: Literal["all", "best"] = "all"
    """`all` keeps each answer that reaches `min_reward`; `best` keeps only the best one for each prompt."""

    @property
    def sampling_temperature(self) -> float:
        return float(self.samples > 1) if self.temperature is None else self.temperature

    @property
    def rows(self) -> RowForm:
        return "tasks" if self.environment else "prompts"
