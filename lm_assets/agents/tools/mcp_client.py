"""One MCP server over standard input and output, through the official SDK."""

import os
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from anyio.from_thread import start_blocking_portal
from mcp import Client, MCPError, StdioServerParameters
from mcp.types import CONNECTION_CLOSED

from lm_assets.agents.tools.processes import ProcessLost


class McpClient:
    """It is never closed: the server is killed with the session that started it."""

    def __init__(self, command: list[str]) -> None:
        # `python` then means this one, also where its environment has not been activated.
        path = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
        server = StdioServerParameters(command=command[0], args=command[1:], env=os.environ | {"PATH": path})
        self._open = ExitStack()
        self._portal = self._open.enter_context(start_blocking_portal())
        try:
            self._client = self._open.enter_context(self._portal.wrap_async_context_manager(Client(server)))
        except BaseExceptionGroup as group:
            raise _first_cause(group) from None

    def definitions(self) -> list[dict[str, Any]]:
        tools, cursor = [], None
        while True:
            page = self._portal.call(partial(self._client.list_tools, cursor=cursor))
            tools += page.tools
            if not (cursor := page.next_cursor):
                break
        functions = (
            {"name": tool.name, "description": tool.description or "", "parameters": tool.input_schema}
            for tool in tools
        )
        return [{"type": "function", "function": function} for function in functions]

    def call(self, name: str, arguments: dict[str, Any]) -> str:
        try:
            result = self._portal.call(self._client.call_tool, name, arguments)
        except MCPError as error:
            if error.code == CONNECTION_CLOSED:
                raise ProcessLost("The tool's server has stopped.") from None
            raise
        text = "\n".join(map(_text, result.content)) or str(result.structured_content or "")
        if result.is_error:
            raise RuntimeError(text)
        return text


def _text(block: Any) -> str:
    return getattr(getattr(block, "resource", block), "text", f"[{block.type} left out]")


def _first_cause(error: BaseException) -> BaseException:
    return _first_cause(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
