"""One request to an OpenAI-compatible server. Nothing that leaves this module holds the key."""

import base64
import json
import logging
import os
import re
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Any, Literal
from urllib.parse import unquote, urlsplit

import openai

from lm_assets.errors import UserError
from lm_assets.inference.asking.bad_requests import BadRequest
from lm_assets.inference.asking.completions import on_the_wire, read_completion
from lm_assets.inference.asking.exchange import ChatReply, ChatRequest
from lm_assets.inference.asking.image_parts import with_image_parts
from lm_assets.progress import Log, printable
from lm_assets.recipe import urls
from lm_assets.recipe.schema.named_model import Server

_OPENAI, _USUAL_VARIABLE = "api.openai.com", "OPENAI_API_KEY"
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_CONNECT_SECONDS = 10
# Local servers are given stand-ins for a key, such as `EMPTY` or `anything`, which an answer may well hold.
_WORD = re.compile(r"[A-Za-z]{,15}|.{,7}")
_LIMIT_KEYS = ("max_tokens", "max_completion_tokens")
# It logs each request's whole URL.
_HTTP_LOGGER = logging.getLogger("httpx2")


@dataclass
class Failure(Exception):
    kind: Literal["busy", "unreachable", "timeout", "error", "fatal"]
    reason: str
    retry_after: float = 0


@dataclass
class Refusal(Exception):
    """The server does not take this request."""

    summary: str
    error: BadRequest
    of_prompt: bool
    """Whether the prompt is surely the cause."""


class ChatClient:
    """It finds out which parameters the server takes. Several threads may use it at once."""

    def __init__(self, server: Server, recipe_key: str, log: Log, pictures: Mapping[str, bytes] = {}) -> None:
        if urls.lacks_a_value(server.url):
            raise UserError(
                f"{recipe_key}: a value in its `url` may be a key, and so was not saved; repeat the `--set`."
            )
        self.server, self.log, parts = server, log, urlsplit(server.url)
        key, self._pictures = _api_key(server, recipe_key), pictures
        login = [unquote(part or "") for part in (parts.username, parts.password)]
        basic = base64.b64encode(":".join(login).encode()).decode() if any(login) else ""
        secrets = {key, basic, *urls.secrets_of(server.url)}
        self._secrets = sorted(filter(None, secrets), key=len, reverse=True)
        authorization = f"Basic {basic}" if basic else f"Bearer {key}" if key else openai.omit
        self._headers: dict[str, Any] = {"Authorization": authorization}
        self._limit_key = "max_completion_tokens"
        if parts.hostname != _OPENAI:  # Some pass over the newer name, and none has a use for an account.
            self._headers |= dict.fromkeys(("OpenAI-Organization", "OpenAI-Project"), openai.omit)
            self._limit_key = "max_tokens"
        self._refused_temperatures: set[float] = set()
        self._lock, self._path = threading.Lock(), f"/chat/completions?{parts.query}".removesuffix("?")
        self._client = openai.OpenAI(
            base_url=urls.without_query(server.url).rstrip("/"),
            api_key=key or "none",
            timeout=openai.Timeout(server.timeout, connect=min(server.timeout, _CONNECT_SECONDS)),
            max_retries=0,  # They would neither pause the other requests, nor cover a broken body.
        )
        _HTTP_LOGGER.addFilter(_scrub_record)

    def close(self) -> None:
        self._client.close()

    def ask(self, request: ChatRequest) -> ChatReply:
        """Gets one reply, or raises `Refusal` or `Failure`.

        Where the server blames a parameter, the request is sent again without it. Later requests follow only
        once that has worked, so that one row's error changes nothing for the others.
        """
        limit_key, temperature, renamed = self._limit_key, request.temperature, False
        if temperature in self._refused_temperatures:
            temperature = None
        while True:
            try:
                reply = self._send(request, limit_key, temperature)
                break
            except Refusal as refusal:
                ours = temperature is not None and "temperature" not in self.server.extra_body
                if not renamed and refusal.error.blames_limit(limit_key):
                    limit_key, renamed = _LIMIT_KEYS[limit_key == _LIMIT_KEYS[0]], True
                elif ours and refusal.error.blames_temperature:
                    temperature = None
                else:
                    raise
        if renamed:
            self._limit_key = limit_key
        if request.temperature is not None and temperature is None:
            self._note_refused(request.temperature)
        return reply

    def _note_refused(self, temperature: float) -> None:
        if temperature not in (0, 1):  # Those are our defaults, and any other was the user's choice.
            advice = "remove `answers.temperature`"
            raise Failure("fatal", f"it refuses a temperature of {temperature:g}; {advice}")
        with self._lock:
            if temperature not in self._refused_temperatures:
                self._refused_temperatures.add(temperature)
                self.log(f"{self.server.name} refuses a temperature of {temperature:g}, so it uses its own.")

    def _send(self, request: ChatRequest, limit_key: str, temperature: float | None) -> ChatReply:
        given = {
            "model": self.server.name,
            "messages": [on_the_wire(with_image_parts(turn, self._pictures)) for turn in request.messages],
            limit_key: request.max_new_tokens,
            "temperature": temperature,
            "tools": request.tools,
        }
        body = {key: value for key, value in given.items() if value is not None} | self.server.extra_body
        try:
            text = self._client.post(self._path, cast_to=str, body=body, options={"headers": self._headers})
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
            raise self._explained(error, request) from None
        try:
            return read_completion(json.loads(text), request.max_new_tokens, self._without_secrets)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise Failure("error", f"its reply is no chat completion ({self._quoted(text)})") from None

    def _explained(self, error: openai.APIStatusError, request: ChatRequest) -> Refusal | Failure:
        status, body = error.status_code, error.body
        message = body.get("message", body) if isinstance(body, dict) else body or ""
        summary, told = f"{status}: {self._quoted(message)}", BadRequest.of(body)
        if status == 402 or (status in (400, 422) and told.blames_account(request)):
            return Failure("fatal", f"it replies {summary}; check the account")
        if status in (400, 413, 422):
            return Refusal(summary, told, of_prompt=status == 413 or told.blames_prompt)
        if status in (408, 409, 429) or status >= 500:
            kind: Any = (
                "fatal" if error.code == "insufficient_quota" else "busy" if status == 429 else "error"
            )
            return Failure(kind, f"it replies {summary}", _retry_after(error.response.headers))
        advice = "check `url`, which usually ends in /v1, and `name`"
        if status in (401, 403):
            variable = _key_variable(self.server)
            advice = f"check {variable}" if variable else "name the variable with its key in `key_variable`"
        return Failure("fatal", f"it replies {summary}; {advice}")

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


def _scrub_record(record: logging.LogRecord) -> bool:
    record.msg, record.args = urls.scrubbed(record.getMessage()), ()
    return True


def _retry_after(headers: Any) -> float:
    """How many seconds the server asks a client to wait. The header may also give a date."""
    with suppress(ValueError):
        return float(headers.get("retry-after-ms", "")) / 1000
    with suppress(ValueError):
        return float(headers.get("retry-after", ""))
    with suppress(ValueError):
        return parsedate_to_datetime(headers.get("retry-after", "")).timestamp() - time.time()
    return 0
