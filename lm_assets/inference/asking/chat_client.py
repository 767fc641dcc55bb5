"""One request to an OpenAI-compatible server. Nothing that leaves this module holds the key."""

import json
import threading
from collections.abc import Mapping
from dataclasses import dataclass

import openai

from lm_assets.inference.asking.bad_requests import BadRequest
from lm_assets.inference.asking.completions import on_the_wire, read_completion
from lm_assets.inference.asking.exchange import ChatReply, ChatRequest
from lm_assets.inference.asking.http_client import Failure, HttpClient
from lm_assets.inference.asking.image_parts import with_image_parts
from lm_assets.progress import Log
from lm_assets.recipe.schema.named_model import Server

_LIMIT_KEYS = ("max_tokens", "max_completion_tokens")


@dataclass
class Refusal(Exception):
    """The server does not take this request."""

    summary: str
    error: BadRequest
    of_prompt: bool
    """Whether the prompt is surely the cause."""


class ChatClient(HttpClient):
    """It finds out which parameters the server takes. Several threads may use it at once."""

    def __init__(self, server: Server, recipe_key: str, log: Log, pictures: Mapping[str, bytes] = {}) -> None:
        super().__init__(server, recipe_key)
        self.log, self._pictures, self._lock = log, pictures, threading.Lock()
        # Some servers pass over the newer name.
        self._limit_key = "max_completion_tokens" if self._is_openai else "max_tokens"
        self._refused_temperatures: set[float] = set()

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
            text = self._request("/chat/completions", body)
        except openai.APIStatusError as error:
            raise self._explained(error, request) from None
        try:
            return read_completion(json.loads(text), request.max_new_tokens, self._without_secrets)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise Failure("error", f"its reply is no chat completion ({self._quoted(text)})") from None

    def _explained(self, error: openai.APIStatusError, request: ChatRequest) -> Refusal | Failure:
        status, summary, told = error.status_code, self._summary(error), BadRequest.of(error.body)
        if status == 402 or (status in (400, 422) and told.blames_account(request)):
            return Failure("fatal", f"it replies {summary}; check the account")
        if status in (400, 413, 422):
            return Refusal(summary, told, of_prompt=status == 413 or told.blames_prompt)
        return self._failure(error)
