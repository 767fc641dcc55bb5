"""An environment with all its tools, and the instance of it that one rollout has."""

import math
from collections import Counter
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from threading import BoundedSemaphore
from typing import Any, NamedTuple, Self

from lm_assets.agents.spec import AgentSpec, server_source
from lm_assets.agents.tools.connection import HostConnection, SessionConnection
from lm_assets.agents.tools.processes import ProcessLost
from lm_assets.data.dataset.index import Prompt
from lm_assets.errors import UserError
from lm_assets.progress import Log, printable

LEAST_SETUP_SECONDS = 120.0
"""An import, a `reset`, a `get_reward` or a server's start may take this long, or ten tool timeouts."""
_STATELESS_SERVERS = 8
"""The most copies of a stateless MCP server that run at once."""


class ToolResult(NamedTuple):
    text: str
    failed: bool = False

    @classmethod
    def of_error(cls, message: str) -> "ToolResult":
        """In the form that TRL gives it, so that a model meets the same text with either trainer."""
        return cls(str({"error": message}), True)


class Environment:
    """Use it as a context, or call `close`. Any thread may use it."""

    def __init__(self, spec: AgentSpec, log: Log = lambda _: None) -> None:
        self.spec, self._host, self._log = spec, HostConnection(spec), log
        self._failed_tools: set[str] = set()
        self.setup_seconds = max(LEAST_SETUP_SECONDS, 10 * spec.tool_timeout)
        self._idle = [SimpleQueue[SessionConnection]() for _ in spec.servers]
        self._places = [BoundedSemaphore(_STATELESS_SERVERS) for _ in spec.servers]
        try:
            self._describe()
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self.close()

    def close(self) -> None:
        self._host.close()

    def require_reward(self, alternative: str = "") -> None:
        if not self.reward_name:
            raise UserError(f"{self.spec.key}.environment: has no method `get_reward`; add one{alternative}.")

    def session(self) -> SessionConnection:
        return self._host.session(self.setup_seconds)

    def connect(self, server: int) -> tuple[SessionConnection, list[dict[str, Any]]]:
        """Starts an MCP server, and returns it with its tools' definitions. Raises `ProcessLost`."""
        spec, started = self.spec, self.spec.servers[server]
        if server_source(spec.key, Path(spec.folder), started.command) != started.source:
            raise UserError(
                f"{spec.key}.tools: the source of `{started.label}` has changed since this run began, or is "
                "not on this machine. Put it back to finish the run, or build again to start a new one."
            )
        session = self.session()
        if "value" in (outcome := session.ask("connect", self.setup_seconds, server=server)):
            return session, outcome["value"]
        session.close()
        if "refusal" in outcome:
            raise UserError(outcome["refusal"])
        raise ProcessLost(f"did not start ({outcome.get('error', 'it gave no answer')})")

    def call_stateless(self, server: int, name: str, arguments: Any) -> ToolResult:
        """Calls any copy of the server that is free."""
        with self._places[server]:
            session = None
            with suppress(Empty):
                session = self._idle[server].get_nowait()
            result, session = self.call_server(server, session, name, arguments)
            if session:
                self._idle[server].put(session)
        return result

    def call_server(
        self, server: int, session: SessionConnection | None, name: str, arguments: Any
    ) -> tuple[ToolResult, SessionConnection | None]:
        """Starts the server if there is no `session`. Also returns that, unless the server died or hung."""
        try:
            session = session or self.connect(server)[0]
            outcome = session.ask("call", self.spec.tool_timeout, name=name, arguments=arguments)
        except ProcessLost as fault:
            return ToolResult.of_error(f"The tool's server {fault}."), None
        if outcome.get("lost") or outcome.get("timed_out"):
            session.close()
            session = None
        return self.result(outcome), session

    def report(self, name: str, result: ToolResult, row: Prompt) -> None:
        """Logs each tool's first error. The run goes on, so a broken tool might otherwise pass unseen."""
        if result.failed and name not in self._failed_tools:
            self._failed_tools.add(name)
            self._log(
                printable(f"The tool `{name}` gave its first error, for {row.where}: {result.text[:300]}")
            )

    def result(self, outcome: dict[str, Any]) -> ToolResult:
        if "value" in outcome:
            return ToolResult(outcome["value"])
        late = f"The tool took more than {self.spec.tool_timeout:g} s."
        return ToolResult.of_error(outcome.get("error") or outcome.get("refusal") or late)

    def value(self, session: SessionConnection, method: str, what: str, **arguments: Any) -> Any:
        """The value of a method whose failure stops the run. `what` starts the error's message."""
        try:
            outcome = session.ask(method, self.setup_seconds, **arguments)
        except ProcessLost as fault:
            raise UserError(f"{what} {fault}.") from None
        if "value" in outcome:
            return outcome["value"]
        if "error" in outcome:
            raise UserError(f"{what} fails ({outcome['error'][:300]}).\n{outcome['trace']}")
        late = f"{what} took more than {self.setup_seconds:g} s; mend it, or raise `tool_timeout`."
        raise UserError(outcome.get("refusal", late))

    def _describe(self) -> None:
        spec = self.spec
        what = f"{spec.key}: loading `{spec.environment.name}`" if spec.environment else f"{spec.key}: a tool"
        try:
            described = self.value(session := self.session(), "describe", what)
        except ProcessLost as fault:
            raise UserError(f"{what} {fault}.") from None
        session.close()
        self.reward_name: str | None = described["reward"]
        """The name of the environment's class, if that has `get_reward`."""
        owned: list[tuple[Any, int | None]] = [(tool, None) for tool in described["definitions"]]
        for place, server in enumerate(spec.servers):
            try:
                session, definitions = self.connect(place)
            except ProcessLost as fault:
                raise UserError(f"{spec.key}.tools: `{server.label}` {fault}; check the command.") from None
            self._idle[place].put(session) if server.stateless else session.close()
            owned += [(tool, place) for tool in definitions]
        self.definitions = [tool for tool, _ in owned]
        self.owners = {tool["function"]["name"]: owner for tool, owner in owned}
        """The MCP server that has each tool. A method or a function has None."""
        for name, count in Counter(tool["function"]["name"] for tool in self.definitions).items():
            if count > 1:
                raise UserError(f"{spec.key}: {count} tools are called `{name}`; rename or remove one.")


class Instance:
    """One rollout's own environment, functions and MCP servers. A server starts when it is first called."""

    def __init__(self, environment: Environment, row: Prompt) -> None:
        self._shared, self._row, self._servers = environment, row, dict[int, SessionConnection | None]()
        self._session: SessionConnection | None = None
        self.crashed = False
        """Whether a call ended the environment's process, or hung so that it had to be killed."""

    def reset(self, task_seed: int, seed: int) -> str:
        """Returns the text that the environment adds to the prompt."""
        if not (self._shared.spec.environment or self._shared.spec.functions):
            return ""
        try:
            self._session = self._shared.session()
        except ProcessLost as fault:
            raise UserError(f"{self._what('reset')} {fault}.") from None
        given = {"row": self._row.fields, "task_seed": task_seed, "seed": seed}
        return self._shared.value(self._session, "reset", self._what("reset"), **given)

    def call(self, name: str, arguments: dict[str, Any]) -> ToolResult:
        shared = self._shared
        if (server := shared.owners[name]) is not None:
            if shared.spec.servers[server].stateless:
                return shared.call_stateless(server, name, arguments)
            result, self._servers[server] = shared.call_server(
                server, self._servers.get(server), name, arguments
            )
            return result
        assert self._session
        try:
            return shared.result(
                self._session.ask("call", shared.spec.tool_timeout, name=name, arguments=arguments)
            )
        except ProcessLost as fault:
            self.crashed = True
            return ToolResult.of_error(f"The tool {fault}.")

    def reward(self) -> float | None:
        """None after a crash, since the environment's state is lost."""
        if self.crashed or not self._session:
            return None
        value = self._shared.value(self._session, "get_reward", what := self._what("get_reward"))
        if isinstance(value, str) or not math.isfinite(value):
            raise UserError(f"{what} gives {value}; make it give a finite number.")
        return value

    def close(self) -> None:
        for session in filter(None, [self._session, *self._servers.values()]):
            session.close()

    def _what(self, method: str) -> str:
        environment = self._shared.spec.environment
        return f"{self._row.where}: " + (f"`{method}` of `{environment.name}`" if environment else "a tool")
