"""The connection to an OpenAI-compatible server: its key, and errors that never show that key."""

import base64
import logging
import os
import re
import time
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Any, Literal
from urllib.parse import unquote, urlsplit

import openai

from lm_assets.errors import UserError
from lm_assets.progress import printable
from lm_assets.recipe import urls
from lm_assets.recipe.schema.named_model import Server

_OPENAI, _USUAL_VARIABLE = "api.openai.com", "OPENAI_API_KEY"
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_CONNECT_SECONDS = 10
# Local servers are given stand-ins for a key, such as `EMPTY` or `anything`, which an answer may well hold.
_WORD = re.compile(r"[A-Za-z]{,15}|.{,7}")
# It logs each request's whole URL.
_HTTP_LOGGER = logging.getLogger("httpx2")


@dataclass
class Failure(Exception):
    kind: Literal["busy", "unreachable", "timeout", "error", "fatal"]
    reason: str
    retry_after: float = 0


class HttpClient:
    """The base of each API's client. Several threads may use it at once."""

    def __init__(self, server: Server, recipe_key: str) -> None:
        if urls.lacks_a_value(server.url):
            raise UserError(
                f"{recipe_key}: a value in its `url` may be a key, and so was not saved; repeat the `--set`."
            )
        self.server, parts = server, urlsplit(server.url)
        key = _api_key(server, recipe_key)
        login = [unquote(part or "") for part in (parts.username, parts.password)]
        basic = base64.b64encode(":".join(login).encode()).decode() if any(login) else ""
        secrets = {key, basic, *urls.secrets_of(server.url)}
        self._secrets = sorted(filter(None, secrets), key=len, reverse=True)
        authorization = f"Basic {basic}" if basic else f"Bearer {key}" if key else openai.omit
        self._headers: dict[str, Any] = {"Authorization": authorization}
        self._is_openai = parts.hostname == _OPENAI
        if not self._is_openai:  # No other server has a use for an account.
            self._headers |= dict.fromkeys(("OpenAI-Organization", "OpenAI-Project"), openai.omit)
        self._query = f"?{parts.query}" if parts.query else ""
        self._client = openai.OpenAI(
            base_url=urls.without_query(server.url).rstrip("/"),
            api_key=key or "none",
            timeout=openai.Timeout(server.timeout, connect=min(server.timeout, _CONNECT_SECONDS)),
            max_retries=0,  # They would neither pause the other requests, nor cover a broken body.
        )
        _HTTP_LOGGER.addFilter(_scrub_record)

    def close(self) -> None:
        self._client.close()

    def _request(self, path: str, body: dict[str, Any] | None = None, timeout: float | None = None) -> str:
        """Posts the body, or gets the path if there is none, and returns the reply's text.

        It raises `Failure` if no reply comes. The caller must catch `openai.APIStatusError`, whose text may
        hold the key.
        """
        options: Any = {"headers": self._headers} | ({"timeout": timeout} if timeout else {})
        try:
            if body is None:
                return self._client.get(path + self._query, cast_to=str, options=options)
            return self._client.post(path + self._query, cast_to=str, body=body, options=options)
        except openai.APITimeoutError as error:
            if "Connect" in type(error.__cause__).__name__:
                raise Failure("unreachable", "it cannot be reached") from None
            raise Failure(
                "timeout", f"it gave no reply within {timeout or self.server.timeout:g} s"
            ) from None
        except openai.APIConnectionError as error:
            cause = self._quoted(error.__cause__ or error)
            if "Connect" in type(error.__cause__).__name__:
                raise Failure("unreachable", f"it cannot be reached ({cause})") from None
            raise Failure("error", f"the connection broke ({cause})") from None

    def _summary(self, error: openai.APIStatusError) -> str:
        """The status and the server's message, fit to be shown."""
        body = error.body
        message = body.get("message", body) if isinstance(body, dict) else body or ""
        return f"{error.status_code}: {self._quoted(message)}"

    def _failure(self, error: openai.APIStatusError) -> Failure:
        """Explains a status that does not blame the request's content."""
        status, summary = error.status_code, self._summary(error)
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
