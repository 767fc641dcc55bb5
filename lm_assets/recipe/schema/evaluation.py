"""How the result is scored."""

import unicodedata
from dataclasses import dataclass, field
from typing import Any, Literal

from lm_assets.recipe.schema.agent import AgentKeys
from lm_assets.recipe.schema.named_model import NamedModel
from lm_assets.recipe.schema.section import limits
from lm_assets.recipe.schema.source import Source

Metric = Literal[
    "loss",
    "labels",
    "json",
    "tool_calls",
    "exact_match",
    "gsm8k",
    "math",
    "f1",
    "rouge_l",
    "judge",
    "multiple_choice",
    "preference",
    "environment",
]


@dataclass(frozen=True)
class Evaluation(AgentKeys):
    """One way to score the trained model beside its base."""

    name: str | None = None
    """Names its scores, checks and file of predictions. Defaults to the source's or the task's name."""
    source: Source | None = None
    """The rows to score. Defaults to the validation split."""
    metric: Metric | str = "loss"
    """`loss`, `labels`, `json`, `tool_calls`, `exact_match`, `gsm8k`, `math`, `f1`, `rouge_l`, `judge`,
    `multiple_choice`, `preference`, `environment`, or your own as `file.py:function`. With `output`, it
    defaults to the metric for that."""
    judge: NamedModel | None = field(default=None, hash=False, repr=False)
    """For `metric: judge`: a Hub id, a folder, `{recipe: NAME}`, or a server as `{url: ..., name: ...}`."""
    criteria: str | None = None
    """Tells the judge what makes an answer better. Defaults to being correct, as asked, and clear."""
    judge_max_tokens: int = limits(1024, ge=1)
    """The longest reply of the judge, with its reasoning."""
    task: str | None = None
    """A task of lm-evaluation-harness, or your own YAML file for it, in place of `source` and `metric`."""
    shots: int | None = limits(None, ge=0)
    """How many solved examples come before each of the task's questions."""
    chat_template: bool = False
    """Asks the task's questions through the chat template, with each solved example as a turn."""
    limit: int | None = limits(None, ge=1)
    """Scores a sample of this many rows. It is the same each time, and a larger limit contains it."""
    prompt: str | None = None
    """A template for the prompt, in which `{question}` is replaced by each question."""
    cue: str = ""
    """The start of the reply, which the model continues."""
    max_new_tokens: int | None = limits(None, ge=1)
    """The longest reply, with its reasoning. The default has room for the reference, and for thinking."""
    sampler: dict[str, Any] | None = field(default=None, hash=False, repr=False)
    """A vLLM server that writes the answers, as `{url: ..., name: ...}`. By default, the worker does."""
    choices: str | None = None
    """The field that lists a question's choices, where it is not recognised."""
    at_least: float | None = None
    """Nothing is exported if the score is below this."""
    at_most: float | None = None
    """Nothing is exported if the score is above this."""
    no_worse_than_base: bool = False
    """Nothing is exported if the base scores better."""

    @property
    def function(self) -> str | None:
        """The name of the user's function, without its file."""
        return self.metric.rpartition(":")[2] if ":" in self.metric else None

    @property
    def generates(self) -> bool:
        """Whether the models write answers, and are not scored by likelihood or by the harness."""
        return not self.task and self.metric not in ("loss", "preference", "multiple_choice")

    @property
    def reads_prompts(self) -> bool:
        """Whether a row may lack an answer."""
        return bool(self.function) or self.metric in ("judge", "environment")

    @property
    def label(self) -> str:
        named = self.task or (self.source.path if self.source else "validation")
        stem = named.rstrip("/").rpartition("/")[2].partition(".")[0]
        usual = "function" if self.function else self.metric
        given = unicodedata.normalize("NFC", self.name or stem)
        words = "".join(char if unicodedata.category(char)[0] in "LMN" else " " for char in given).split()
        # It names a file, whose length is counted in bytes.
        return "_".join(words).encode()[:100].decode(errors="ignore") or usual
