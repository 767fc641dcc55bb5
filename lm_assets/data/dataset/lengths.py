"""How long a training set's examples may be."""

from dataclasses import dataclass

from lm_assets.data.tokenizing.sides import NEVER


@dataclass(frozen=True)
class Lengths:
    block: int
    """The tokens in a block or window of text."""
    cuts: bool = True
    """Whether the recipe sets `max_length`, so that conversations are cut to the same length."""
    context: int | None = None
    answer_room: int = 0
    """The tokens that an answer to a prompt may have, where the objective samples its answers."""

    @property
    def conversation(self) -> int:
        """The most tokens that a sequence of a conversation may have."""
        return self.block if self.cuts else self.context or NEVER - 1

    def needed(self, longest: int) -> int:
        """The length that a run must allow for, where the longest conversation or prompt has this one."""
        return max(self.block, min(longest + self.answer_room, self.conversation))
