"""The keys that give a model tools. An objective, an evaluation and a teacher each have them."""

from dataclasses import dataclass, field
from typing import Any

from lm_assets.recipe.schema.section import Section, limits

ROLLOUT_LIMITS = ("max_turns", "tool_timeout", "max_result_chars")
"""The keys that have no effect without an environment or tools."""


@dataclass(frozen=True, kw_only=True)
class AgentKeys(Section):
    """The tools that a model may call over several turns, and the limits of one rollout."""

    environment: str | None = None
    """A class as `file.py:Class`, with `reset`, public methods as tools, and `get_reward`."""
    tools: tuple[str | dict[str, Any], ...] = field(default=(), hash=False)
    """Functions as `file.py:function`, and MCP servers as `{mcp: [COMMAND, ARGUMENT...]}`."""
    max_turns: int = limits(8, ge=1, le=1000)
    """The most replies that the model writes in one rollout."""
    tool_timeout: float = limits(30.0, gt=0, le=86400)
    """The seconds that one call of a tool may take."""
    max_result_chars: int = limits(4000, ge=100)
    """A tool's result is cut to this many characters."""

    @property
    def has_tools(self) -> bool:
        return bool(self.environment or self.tools)

    @property
    def agent_keys(self) -> dict[str, Any]:
        """The values of these keys alone, in a section that has others too."""
        return {key: getattr(self, key) for key in AgentKeys.keys()}  # noqa: SIM118
