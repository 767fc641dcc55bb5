"""What training minimizes."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from lm_assets.recipe.schema.agent import ROLLOUT_LIMITS, AgentKeys
from lm_assets.recipe.schema.named_model import NamedModel, model_label
from lm_assets.recipe.schema.section import limits

RowForm = Literal["answers", "pairs", "thumbs", "prompts", "tasks"]
"""How a source's rows are read. `thumbs` takes pairs too, as one good answer and one bad. `tasks` are prompts
for an environment, which reads all of a row's fields, and may supply the prompt itself."""
PROMPTED = ("prompts", "tasks")
"""The forms of the rows that a model answers."""

JUDGE = "judge"
"""The reward that `objective.judge` gives."""
# Allowances for a rollout's length, which is not known until its tools have run.
_DEFINITION_TOKENS, _CHARACTERS_PER_TOKEN = 4096, 3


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
_AGENT_ADAPTER_RATE = 5e-5
"""Few of a rollout's tokens decide its reward, and at the rate of `grpo` an agent hardly moves. At twice
this one, its choices swing from step to step."""


@dataclass(frozen=True)
class Objective(AgentKeys):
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
    """For `grpo`: `exact_match`, `gsm8k`, `math`, `f1`, `rouge_l`, `labels`, `json`, `tool_calls`, `judge`,
    or your own as `file.py:function`."""
    reward_weights: tuple[float, ...] = ()
    """One for each of `rewards`. Each defaults to 1."""
    judge: NamedModel | None = field(default=None, hash=False, repr=False)
    """For the reward `judge`: a Hub id, a folder, `{recipe: NAME}` or `{url: ..., name: ...}`."""
    criteria: str | None = None
    """Tells the judge what deserves a high grade. Defaults to doing what was asked, correctly."""
    judge_max_tokens: int = limits(1024, ge=1)
    """The longest reply of the judge, with its reasoning."""
    generations: int = limits(8, ge=2)
    """How many answers `grpo` samples for each prompt."""
    max_new_tokens: int = limits(256, ge=1)
    """The longest answer to sample. With tools, it is the longest reply in each turn."""
    sampler: dict[str, Any] | None = field(default=None, hash=False, repr=False)
    """A vLLM server that samples for `grpo`, as `{url: ..., name: ...}`. By default, the worker does."""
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

    def usual_rate(self, with_adapter: bool) -> float:
        """A fixed rate that suits it. `learning_rate: auto` scales its choice by this over that of `sft`."""
        if not with_adapter:
            return TYPES[self.type].full_rate
        return (
            _AGENT_ADAPTER_RATE if self.type == "grpo" and self.has_tools else TYPES[self.type].adapter_rate
        )

    @property
    def rows(self) -> RowForm:
        if self.type == "grpo" and self.environment:
            return "tasks"
        return "prompts" if self.type == "distill" and self.on_policy else TYPES[self.type].rows

    @property
    def samples(self) -> bool:
        """Whether the model writes the answers that it learns from."""
        return self.rows in PROMPTED

    @property
    def sampled_tokens(self) -> int:
        """The most tokens that the model writes for one prompt, over all its turns."""
        return self.samples * self.max_new_tokens * (self.max_turns if self.has_tools else 1)

    @property
    def rollout_tokens(self) -> int:
        """How many tokens a prompt may grow by: the model's own, and any tools' definitions and results."""
        results = (self.max_turns - 1) * self.max_result_chars // _CHARACTERS_PER_TOKEN
        return self.sampled_tokens + self.has_tools * (_DEFINITION_TOKENS + results)

    @property
    def reward_functions(self) -> list[str]:
        """Its rewards that are rules or the user's functions."""
        return [name for name in self.rewards if name != JUDGE]

    def without_secrets(self) -> "Objective":
        """For a tracker. A server's address or an MCP server's arguments may hold a key."""
        tools = tuple(tool if isinstance(tool, str) else "mcp" for tool in self.tools)
        sampler = self.sampler and {"name": self.sampler["name"]}
        return replace(self, tools=tools, sampler=sampler, judge=self.judge and model_label(self.judge))

    @property
    def judge_keys(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("judge", "criteria", "judge_max_tokens")}

    def idle_keys(self) -> dict[str, str]:
        """The keys of `grpo` and `distill` that it does not use, each with what it would need."""
        grpo, distill = "`objective.type: grpo`", "`objective.type: distill`"
        grouped = ("rewards", "reward_weights", "generations", "scale_rewards", "normalize")
        is_grpo = self.type == "grpo"
        idle = dict.fromkeys(() if is_grpo else (*grouped, "environment", "tools", "sampler"), grpo)
        idle |= dict.fromkeys(
            () if is_grpo and self.has_tools else ROLLOUT_LIMITS, "`environment` or `tools`"
        )
        idle |= dict.fromkeys(
            () if is_grpo and JUDGE in self.rewards else self.judge_keys, "`judge` in `objective.rewards`"
        )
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
