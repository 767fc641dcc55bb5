"""A session: the process that holds one rollout's environment and functions, or one MCP server's client.

Each request names a method of `Session`, and is answered with its `value`, or with an `error` and a `trace`.
"""

import asyncio
import gc
import inspect
import json
import os
import random
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from multiprocessing.connection import Connection
from typing import Any

from lm_assets.agents.spec import AgentSpec
from lm_assets.agents.tools.processes import ProcessLost, has_children, kill_descendants
from lm_assets.data.records.user_code import load_function, user_traceback
from lm_assets.errors import UserError, first_line

INTERRUPT = signal.SIGUSR1
"""Tells a session that the time for its request is up."""

Tool = Callable[..., Any]


class _TimeIsUp(BaseException):
    """No `except Exception` in a tool catches it."""


def load_code(spec: AgentSpec) -> tuple[Tool | None, list[Tool]]:
    """The environment's class, and the functions."""
    factory = spec.environment and load_function(f"{spec.key}.environment", *spec.environment)
    return factory, [load_function(f"{spec.key}.tools", *function) for function in spec.functions]


class Session:
    def __init__(self, spec: AgentSpec) -> None:
        self._spec, self._busy = spec, False
        self._environment: Any = None
        self._tools: dict[str, Tool] = {}
        self._server: Any = None

    def serve(self, parent: Connection) -> None:
        signal.signal(INTERRUPT, self._interrupt)
        with suppress(EOFError, OSError):
            parent.send_bytes(str(os.getpid()).encode())
            while True:
                method, arguments = json.loads(parent.recv_bytes())
                parent.send_bytes(json.dumps(self._outcome(getattr(self, method), arguments)).encode())

    def describe(self) -> dict[str, Any]:
        """The tools' definitions, as transformers writes them, and the name of the environment's reward."""
        tools, has_reward = self._create(), hasattr(self._environment, "get_reward")
        return {
            "definitions": [self._definition(tool) for tool in tools],
            "reward": type(self._environment).__name__ if has_reward else None,
        }

    def reset(self, row: dict[str, Any], task_seed: int, seed: int) -> str:
        """Rollouts of one task draw the same random numbers until `reset` ends, and then their own."""
        _seed(task_seed)
        self._tools = {tool.__name__: tool for tool in self._create()}
        observation = self._run(self._environment.reset, row) if self._spec.environment else None
        _seed(seed)
        return "" if observation is None else as_text(observation)

    def call(self, name: str, arguments: dict[str, Any]) -> str:
        result = (
            self._server.call(name, arguments) if self._server else self._run(self._tools[name], arguments)
        )
        return clipped(as_text(result), self._spec.max_result_chars)

    def get_reward(self) -> float | str:
        """A number, or else what it gave, as text."""
        value = self._run(self._environment.get_reward, {})
        with suppress(TypeError, ValueError, OverflowError):
            return repr(value) if isinstance(value, str | bytes) else float(value)
        return f"{value!r:.60}"

    def connect(self, server: int) -> list[dict[str, Any]]:
        """Starts an MCP server, and returns its tools' definitions."""
        try:
            from lm_assets.agents.tools.mcp_client import McpClient
        except ImportError:
            raise UserError(f"{self._spec.key}.tools: needs the MCP SDK; run `pip install mcp`.") from None
        self._server = McpClient(self._spec.servers[server].command)
        return self._server.definitions()

    def close(self) -> None:
        """Lets the environment's finalizers run, such as that of a temporary folder."""
        self._environment, self._tools = None, {}
        gc.collect()
        sys.stdout.flush()
        if has_children():
            kill_descendants(os.getpid())

    def _outcome(self, method: Tool, arguments: dict[str, Any]) -> dict[str, Any]:
        try:
            try:
                self._busy = True
                return {"value": method(**arguments)}
            finally:
                self._busy = False
        except _TimeIsUp:
            return {"timed_out": True}
        except UserError as error:
            return {"refusal": str(error)}
        except BaseException as error:
            message = clipped(as_text(error) or type(error).__name__, self._spec.max_result_chars)
            return {"error": message, "trace": user_traceback(error), "lost": isinstance(error, ProcessLost)}

    def _interrupt(self, *_: Any) -> None:
        if self._busy:
            raise _TimeIsUp

    def _create(self) -> list[Tool]:
        """Makes the environment. Returns the functions and then its public methods, in TRL's order."""
        factory, functions = load_code(self._spec)
        if not (factory and self._spec.environment):
            return functions
        self._environment = factory()
        names = [name for name, _ in inspect.getmembers(type(self._environment), inspect.isfunction)]
        if "reset" not in names:
            raise UserError(
                f"{self._spec.key}.environment: `{self._spec.environment.name}` has no method `reset`; "
                "add `def reset(self, **row)`."
            )
        public = [name for name in names if name not in ("reset", "get_reward") and not name.startswith("_")]
        return [*functions, *(getattr(self._environment, name) for name in public)]

    def _definition(self, tool: Tool) -> dict[str, Any]:
        from transformers.utils.chat_template_utils import get_json_schema

        try:
            return get_json_schema(tool)
        except Exception as error:
            private = ", or start its name with `_` if it is no tool" * inspect.ismethod(tool)
            raise UserError(
                f"{self._spec.key}: the tool `{getattr(tool, '__name__', tool)}` cannot be described to the "
                f"model ({first_line(error)}). Give it type hints, and a docstring that lists each argument "
                f"under `Args:`{private}."
            ) from None

    def _run(self, function: Tool, arguments: dict[str, Any]) -> Any:
        if not inspect.isawaitable(result := function(**arguments)):
            return result
        task = asyncio.ensure_future(result, loop=self._loop)
        try:
            return self._loop.run_until_complete(task)
        finally:
            task.cancel()

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        """One for the whole rollout, since a tool may keep a client that belongs to it."""
        return asyncio.new_event_loop()


def as_text(result: Any) -> str:
    """What the model reads of a tool's result. Of a list of typed parts, that is their text."""
    if isinstance(result, list) and result and all(map(_is_part, result)):
        result = "".join(part["text"] if "text" in part else f"[{part['type']} left out]" for part in result)
    return str(result).encode(errors="replace").decode()


def clipped(text: str, most: int) -> str:
    if (over := len(text) - most) <= 0:
        return text
    return f"{text[:most]}\n[{over:,} more characters are left out]"


def _is_part(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    is_text = value.get("type") == "text" and isinstance(value.get("text"), str)
    return is_text or (value.get("type") in ("image", "audio") and value.keys() & {"image", "data"} != set())


def _seed(seed: int) -> None:
    """Without this, every fork would also repeat the draws of numpy and torch."""
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)
