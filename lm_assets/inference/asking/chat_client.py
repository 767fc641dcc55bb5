"""One request to an OpenAI-compatible server. Nothing that leaves this module holds the key."""

import base64
import json
import os
import re
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Any, Literal
from urllib.parse import parse_qsl, unquote, urlsplit

import openai

from lm_assets.data.records.record import Message
from lm_assets.errors import UserError
from lm_assets.inference.asking.exchange import ChatReply, ChatRequest
from lm_assets.progress import printable
from lm_assets.recipe.schema.named_model import Server

_OPENAI, _USUAL_VARIABLE = "api.openai.com", "OPENAI_API_KEY"
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_CONNECT_SECONDS = 10
# Local servers are given stand-ins for a key, such as `EMPTY` or `anything`, which an answer may well hold.
_WORD = re.compile(r"[A-Za-z]{,15}|.{,7}")
_SENT = ("role", "content", "name", "tool_call_id", "tool_calls")


@dataclass
class Failure(Exception):
    kind: Literal["busy", "unreachable", "timeout", "error", "fatal"]
    reason: str
    retry_after: float = 0


class ChatClient:
    def __init__(self, server: Server, recipe_key: str) -> None:
        self.server, parts = server, urlsplit(server.url)
        key, query = _api_key(server, recipe_key), dict(parse_qsl(parts.query))
        login = [unquote(part or "") for part in (parts.username, parts.password)]
        basic = base64.b64encode(":".join(login).encode()).decode() if any(login) else ""
        secrets = {key, basic, login[1] or login[0], parts.password or "", parts.query}
        secrets |= {value for name, value in query.items() if "version" not in name.lower()}
        self._secrets = sorted(filter(None, secrets), key=len, reverse=True)
        authorization = f"Basic {basic}" if basic else f"Bearer {key}" if key else openai.omit
        self._headers: dict[str, Any] = {"Authorization": authorization}
        self._limit_key = "max_completion_tokens"
        if parts.hostname != _OPENAI:  # The others all know the older name, and have no use for an account.
            self._headers |= dict.fromkeys(("OpenAI-Organization", "OpenAI-Project"), openai.omit)
            self._limit_key = "max_tokens"
        self._client = openai.OpenAI(
            base_url=server.address,
            api_key=key or "none",
            default_query=query,
            timeout=openai.Timeout(server.timeout, connect=min(server.timeout, _CONNECT_SECONDS)),
            max_retries=0,  # They would neither pause the other requests, nor cover a broken body.
        )

    def close(self) -> None:
        self._client.close()

    def ask(self, request: ChatRequest) -> ChatReply:
        """Sends the request once. Raises `Failure` where the server gives no reply."""
        given = {
            self._limit_key: request.max_new_tokens,
            "temperature": request.temperature,
            "tools": request.tools,
        }
        options = {key: value for key, value in given.items() if value is not None}
        try:
            response = self._client.chat.completions.with_raw_response.create(
                model=self.server.name,
                messages=[*map(_on_the_wire, request.messages)],
                extra_headers=self._headers,
                extra_body=options | self.server.extra_body,
            )
        except openai.APITimeoutError as error:
            if "Connect" in type(error.__cause__).__name__:
                raise Failure("unreachable", "it cannot be reached") from None
            raise Failure("timeout", f"it gave no reply within {self.server.timeout:g} s") from None
        except openai.APIConnectionError as error:
            cause = self._quoted(error.__cause__ or error)
            if "Connect" in type(error.__cause__).__name__:
                raise Failure("unreachable", f"it cannot be reached ({cause})") from None
            raise Failure("error", f"the connection broke ({cause})") from None
        except openai.APIStatusError as error:
            return self._refusal(error)
        try:
            return _reply(json.loads(response.text), self._without_secrets)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise Failure(
                "error", f"its reply is no chat completion ({self._quoted(response.text)})"
            ) from None

    def _refusal(self, error: openai.APIStatusError) -> ChatReply:
        status, body = error.status_code, error.body
        message = body.get("message", body) if isinstance(body, dict) else body or ""
        summary = f"{status}: {self._quoted(message)}"
        if status in (400, 413, 422):
            return ChatReply(fault="refused", detail=summary)
        if status in (408, 409, 429) or status >= 500:
            kind: Any = (
                "fatal" if error.code == "insufficient_quota" else "busy" if status == 429 else "error"
            )
            raise Failure(kind, f"it replies {summary}", _retry_after(error.response.headers))
        advice = "check `url`, which usually ends in /v1, and `name`"
        if status in (401, 403):
            variable = _key_variable(self.server)
            advice = f"check {variable}" if variable else "name the variable with its key in `key_variable`"
        raise Failure("fatal", f"it replies {summary}; {advice}")

    def _without_secrets(self, text: str, even_words: bool = False) -> str:
        for secret in self._secrets:
            if (even_words and len(secret) > 2) or not _WORD.fullmatch(secret):
                text = text.replace(secret, "[key]")
        return text

    def _quoted(self, text: object) -> str:
        return printable(
            re.sub(r"\s+", " ", self._without_secrets(str(text), even_words=True))[:300].strip(" .")
        )


def _key_variable(server: Server) -> str | None:
    """Unless the recipe says so, OpenAI's key goes to no other machine than the one that it is for."""
    meant_for = (_OPENAI, *_LOOPBACK, urlsplit(os.environ.get("OPENAI_BASE_URL", "")).hostname)
    return server.key_variable or (_USUAL_VARIABLE if urlsplit(server.url).hostname in meant_for else None)


def _api_key(server: Server, recipe_key: str) -> str:
    variable = _key_variable(server)
    key = os.environ.get(variable, "").strip() if variable else ""
    if server.key_variable and not key:
        raise UserError(f"{recipe_key}: the variable that `key_variable` names is not set; export the key.")
    if not (key.isascii() and key.isprintable()):
        raise UserError(f"{recipe_key}: {variable} holds a character that no key has; set it again.")
    return key


def _on_the_wire(message: Message) -> Any:
    """The API wants each call's arguments as JSON text, and no key that it does not know."""
    sent = {key: message[key] for key in _SENT if key in message}
    if calls := sent.get("tool_calls"):
        sent["tool_calls"] = [call | {"function": _with_text(call["function"])} for call in calls]
    return sent


def _with_text(function: dict[str, Any]) -> dict[str, Any]:
    given = function.get("arguments") or {}
    return function | {
        "arguments": given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
    }


def _reply(body: Any, cleaned: Callable[[str], str]) -> ChatReply:
    choice, tokens = body["choices"][0], int((body.get("usage") or {}).get("completion_tokens") or 0)
    returned, finish = choice["message"], choice.get("finish_reason")
    if isinstance(content := returned.get("content") or "", list):
        content = "".join(part["text"] for part in content if part["type"] == "text")
    thought = returned.get("reasoning_content") or returned.get("reasoning") or ""
    message: Message = {
        "role": "assistant",
        "content": cleaned(content),
        "reasoning_content": cleaned(thought),
    }
    try:
        message["tool_calls"] = [_call(call, cleaned) for call in returned.get("tool_calls") or ()]
        json.dumps(message, ensure_ascii=False).encode()
    except ValueError:  # Half of a call's arguments, or of a surrogate pair.
        return ChatReply(fault="cut off", tokens=tokens)
    return ChatReply.of(message, finish not in ("length", "content_filter", "abort", "error"), tokens)


def _call(call: dict[str, Any], cleaned: Callable[[str], str]) -> dict[str, Any]:
    arguments = json.loads(cleaned(_with_text(call["function"])["arguments"]), strict=False)
    function = {"name": cleaned(call["function"]["name"]), "arguments": arguments}
    return ({"id": cleaned(call["id"])} if call.get("id") else {}) | {
        "type": "function",
        "function": function,
    }


def _retry_after(headers: Any) -> float:
    """How many seconds the server asks a client to wait. The header may also give a date."""
    with suppress(ValueError):
        return float(headers.get("retry-after-ms", "")) / 1000
    with suppress(ValueError):
        return float(headers.get("retry-after", ""))
    with suppress(ValueError):
        return parsedate_to_datetime(headers.get("retry-after", "")).timestamp() - time.time()
    return 0
