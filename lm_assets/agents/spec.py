"""An environment and its tools, with their source, in the form that travels with a job."""

from dataclasses import asdict, dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from lm_assets.data.records.user_code import read_code
from lm_assets.recipe.schema import Data
from lm_assets.recipe.schema.agent import AgentKeys
from lm_assets.store.hashing import hash_file, hash_value

_SCRIPTS = (".js", ".mjs", ".cjs", ".ts", ".sh", ".rb", ".jar")


class UserCode(NamedTuple):
    name: str
    """As `file.py:name`."""
    code: str
    """The file, and the project's modules that it imports."""

    @property
    def identity(self) -> list[str]:
        return [self.name.rpartition(":")[2], hash_value(self.code)]


class McpServer(NamedTuple):
    command: list[str]
    source: str
    """A hash of the project's source files that the command names."""
    stateless: bool

    @property
    def identity(self) -> list[str]:
        """The command is hashed, since it may hold a key."""
        return ["mcp", hash_value(self)]

    @property
    def label(self) -> str:
        """Its program, and any script. Other arguments may be secret."""
        return " ".join([self.command[0], *(w for w in self.command[1:] if w.endswith((".py", *_SCRIPTS)))])


@dataclass(frozen=True)
class AgentSpec:
    key: str
    """The section of the recipe that names these."""
    folder: str
    """The project's folder. Tools run in it, on a machine that has it."""
    environment: UserCode | None
    functions: list[UserCode]
    servers: list[McpServer]
    max_turns: int
    tool_timeout: float
    max_result_chars: int
    special_tokens: str
    allow_dropping: list[str]
    """These two are the keys of `data`."""

    @classmethod
    def read(cls, project: Path, keys: AgentKeys, key: str, data: Data) -> "AgentSpec | None":
        """None where the keys name no tools."""
        if not keys.has_tools:
            return None

        def code(field: str, name: str) -> UserCode:
            return UserCode(name, read_code(f"{key}.{field}", project, name))

        def server(entry: dict[str, Any]) -> McpServer:
            command = list(map(str, entry["mcp"]))
            return McpServer(command, server_source(key, project, command), bool(entry.get("stateless")))

        return cls(
            key,
            str(project.absolute()),
            code("environment", keys.environment) if keys.environment else None,
            [code("tools", tool) for tool in keys.tools if isinstance(tool, str)],
            [server(tool) for tool in keys.tools if isinstance(tool, dict)],
            keys.max_turns,
            keys.tool_timeout,
            keys.max_result_chars,
            data.special_tokens,
            [kind for kind in ("system", "tools") if kind in data.allow_dropping],
        )

    @classmethod
    def from_json(cls, values: dict[str, Any], folder: str) -> "AgentSpec":
        parts: dict[str, Any] = {
            "environment": values["environment"] and UserCode(*values["environment"]),
            "functions": [UserCode(*function) for function in values["functions"]],
            "servers": [McpServer(*server) for server in values["servers"]],
        }
        return cls(folder=folder, **values | parts)

    def to_json(self) -> dict[str, Any]:
        """It leaves out the folder, since a project may be moved."""
        return {name: value for name, value in asdict(self).items() if name != "folder"}

    @property
    def identity(self) -> list[Any]:
        """All that decides a rollout. Moving or renaming a file does not change it."""
        parts = [self.environment, *self.functions, *self.servers]
        limits = [self.max_turns, float(self.tool_timeout), self.max_result_chars]
        return [*(part and part.identity for part in parts), limits, self.special_tokens, self.allow_dropping]


def server_source(key: str, project: Path, command: list[str]) -> str:
    """Hashes the source files that an MCP server's command names. Its data files may change as it runs."""
    modules = [word.replace(".", "/") for flag, word in pairwise(command) if flag == "-m"]
    named = [*command, *(module + ending for module in modules for ending in (".py", "/__main__.py"))]
    sources = []
    for word in named:
        is_program = word == command[0] and word.startswith("./")
        if word.endswith(".py") and (project / word).is_file():
            sources.append(read_code(f"{key}.tools", project, f"{word}:"))
        elif (word.endswith(_SCRIPTS) or is_program) and (project / word).is_file():
            sources.append(hash_file(project / word))
    return hash_value(sources)
