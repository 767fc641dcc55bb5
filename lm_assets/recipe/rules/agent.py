"""Rules for the keys that give a model tools, and for a server that samples."""

from collections.abc import Iterator
from typing import Any

from lm_assets.recipe.rules import Fault, named_model
from lm_assets.recipe.schema import Recipe
from lm_assets.recipe.schema.agent import ROLLOUT_LIMITS, AgentKeys

_MCP_FORM = "must be `file.py:function`, or an MCP server as `{mcp: [COMMAND, ARGUMENT...]}`"


def impossible(recipe: Recipe) -> Iterator[Fault]:
    sections: dict[str, Any] = {"objective": recipe.objective}
    sections |= {f"evaluation.{at}": entry for at, entry in enumerate(recipe.evaluation)}
    sections |= {f"{key}.answers": source.answers for key, source in recipe.data.taught.items()}
    for prefix, section in sections.items():
        yield from ((f"{prefix}.{key}", problem) for key, problem in _tools(section))
        if section.sampler is not None:
            yield from _sampler(f"{prefix}.sampler", section.sampler)
    if recipe.data.special_tokens == "tokens" and any(section.has_tools for section in sections.values()):
        yield "data.special_tokens", "`tokens` would let a tool's result forge a turn; remove the key"
    if recipe.data.deduplicate == "near" and recipe.objective.environment:
        yield (
            "data.deduplicate",
            "`near` compares prompts, which an environment's rows may share; use `exact`",
        )


def idle_limits(keys: AgentKeys) -> Iterator[Fault]:
    for key in () if keys.has_tools else ROLLOUT_LIMITS:
        if getattr(keys, key) != getattr(AgentKeys, key):
            yield key, "has no effect here: it needs `environment` or `tools`. Set that, or remove the key"


def _tools(keys: AgentKeys) -> Iterator[Fault]:
    if keys.environment is not None and not _names_code(keys.environment):
        yield "environment", "must name both a file and a class, as in `shop.py:Shop`"
    for at, tool in enumerate(keys.tools):
        if not (_names_code(tool) if isinstance(tool, str) else _is_mcp_server(tool)):
            yield f"tools.{at}", _MCP_FORM


def _names_code(name: str) -> bool:
    return all(name.rpartition(":"))


def _is_mcp_server(tool: dict[str, Any]) -> bool:
    command = tool.get("mcp")
    is_command = isinstance(command, list) and command and all(type(w) in (str, int, float) for w in command)
    return (
        bool(is_command)
        and tool.keys() <= {"mcp", "stateless"}
        and tool.get("stateless") in (None, True, False)
    )


def _sampler(key: str, server: dict[str, Any]) -> Iterator[Fault]:
    if "url" in server:
        yield from named_model.impossible(key, server)
    else:
        yield key, "must be a vLLM server, as `{url: http://localhost:8000/v1, name: MODEL}`"
