"""What a rollout starts from, and what it leaves."""

from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any, NamedTuple

import numpy as np

from lm_assets.data.dataset.index import Prompt, Segment
from lm_assets.data.images.media import loaded_media
from lm_assets.data.records.record import Message
from lm_assets.inference.call_syntax import Call
from lm_assets.inference.reply_form import Parts
from lm_assets.store.hashing import hash_value


class Ending(StrEnum):
    """Why a rollout ended. These values are stored."""

    ANSWERED = "answered"
    """The model wrote a reply without a call."""
    CUT_OFF = "cut_off"
    """A reply reached its limit of tokens."""
    MAX_TURNS = "max_turns"
    """The last reply that was allowed had calls. They were not run."""
    CONTEXT_FULL = "context_full"
    """The tools' results left no room for another reply."""
    CRASHED = "crashed"
    """A tool ended the environment's process, or hung so that it had to be killed."""
    REFUSED = "refused"
    """The chat template, or a teacher's server, refuses the conversation."""


class Attempt(NamedTuple):
    """A rollout that is yet to be made."""

    row: Prompt
    task_seed: tuple[int, ...]
    """For the environment's `reset`. The rollouts of a group have the same."""
    seed: tuple[int, ...]
    """For sampling, and for the tools."""

    @classmethod
    def outside_training(cls, row: Prompt, sample: int = 0) -> "Attempt":
        """Its seeds go by what the row holds, so every model gets the same task, wherever the row lies."""
        task = int(hash_value([row.messages, row.fields])[:15], 16)
        return cls(row, (task,), (task, sample))


@dataclass
class Trajectory:
    row: Prompt
    messages: list[Message]
    """The whole conversation."""
    prompt_length: int
    """How many of the messages were given, before the model's first reply."""
    ending: Ending | None = None
    tool_calls: int = 0
    tool_errors: int = 0
    invalid_calls: int = 0
    """Those among the errors that could not be read, or named no tool."""
    rewards: dict[str, float | None] = field(default_factory=dict)
    """By name. One is None where the environment crashed, or the judge gave no grade."""
    segments: list[Segment] = field(default_factory=list)
    """Its sequences, whose targets are the sampled tokens. A template that rewrites turns gives several."""
    logprobs: list[float] = field(default_factory=list)
    """Of each sampled token, where they came from another engine than the trainer's."""

    @property
    def turns(self) -> int:
        return sum(message["role"] == "assistant" for message in self.messages[self.prompt_length :])

    @property
    def counts(self) -> dict[str, int]:
        """What training and evaluation report of a rollout, besides its reward and its ending."""
        return {"turns": self.turns, "tool_calls": self.tool_calls, "tool_errors": self.tool_errors}

    @property
    def sampled_ids(self) -> list[int]:
        return [token for segment in self.segments for token in segment.ids[segment.mask].tolist()]

    @property
    def before_reply(self) -> list[Message]:
        """The conversation up to the model's last reply."""
        return self.messages[: self._last_reply]

    @property
    def reply(self) -> Parts:
        message = self.messages[self._last_reply]
        calls = [Call(**call["function"]) for call in message.get("tool_calls", ())]
        cut_off = self.ending == Ending.CUT_OFF
        return Parts(message.get("reasoning_content", ""), message["content"], calls, cut_off)

    @property
    def _last_reply(self) -> int:
        return max(at for at, message in enumerate(self.messages) if message["role"] == "assistant")

    def to_json(self) -> dict[str, Any]:
        """All but its row. A sequence is its ids, the edges of its runs of targets, and its images."""
        segments = [
            [s.ids.tolist(), np.flatnonzero(np.diff(s.mask, prepend=False)).tolist(), s.media]
            for s in self.segments
        ]
        return {name: value for name, value in vars(self).items() if name != "row"} | {"segments": segments}

    @classmethod
    def from_json(cls, row: Prompt, values: dict[str, Any]) -> "Trajectory":
        segments = [
            Segment(
                np.array(ids, np.int64),
                np.searchsorted(edges, np.arange(len(ids)), "right") % 2 == 1,
                media=loaded_media(media),
            )
            for ids, edges, media in values["segments"]
        ]
        trajectory = cls(row, **values)
        return replace(
            trajectory, ending=Ending(values["ending"]), rewards=dict(values["rewards"]), segments=segments
        )
