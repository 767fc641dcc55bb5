"""The requests that a vLLM server is sent. Each is retried, and a failure says how to start the server."""

import json
import re
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import openai
from tenacity import RetryCallState, Retrying, retry_if_exception, wait_exponential, wait_random

from lm_assets.errors import UserError
from lm_assets.inference.asking.http_client import Failure, HttpClient
from lm_assets.progress import Log
from lm_assets.recipe.schema.named_model import Server

T = TypeVar("T")

FIRST_PAUSE = 0.5
_LONGEST_PAUSE, _UNLOAD_SECONDS = 30, 10
# A server that has answered before may be restarting, which takes minutes. Any other is likely not there.
_RETRIES_BEFORE_CONTACT = 2
# What a request leaves out, vLLM takes from the model's generation config.
_WHOLE_DISTRIBUTION = {
    "top_p": 1.0,
    "top_k": 0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
}


class ServedModel(NamedTuple):
    name: str
    adapter: Path | None = None
    """The folder that the server loads it from, unless it is the base."""


class Completion(NamedTuple):
    tokens: list[int]
    """With any stop token."""
    logprobs: list[float]


class VllmClient(HttpClient):
    """Its methods raise `UserError`. Several threads may use it at once."""

    def __init__(self, server: Server, recipe_key: str, log: Log) -> None:
        super().__init__(server, recipe_key)
        self.recipe_key, self.log, self.base = recipe_key, log, ServedModel(server.name)
        self._closed, self._has_answered = threading.Event(), False
        self._logged_kinds: set[str] = set()

    def close(self) -> None:
        self._closed.set()
        super().close()

    def error(self, reason: str) -> UserError:
        return UserError(f"{self.recipe_key}: {self.server.name} at {self.server.address}: {reason}.")

    def require_base(self) -> None:
        self._patiently(self._require_base)

    def complete(
        self,
        model: ServedModel,
        prompt: list[int],
        limit: int,
        temperature: float,
        seed: int,
        stops: list[int],
    ) -> Completion:
        """Samples at least one token. The server may have a lower limit, or further stop tokens."""
        body = {"max_tokens": limit, "temperature": temperature, "seed": seed, "stop_token_ids": stops}
        return self._patiently(lambda: self._complete(model, prompt, body | {"logprobs": 0}, _completion))

    def likeliest(
        self, model: ServedModel, prompt: list[int], count: int, temperature: float = 1.0
    ) -> dict[str, float]:
        """The log-probabilities that the server reports for the likeliest next tokens."""
        body = {"max_tokens": 1, "temperature": temperature, "seed": 0, "logprobs": count}

        def read(choice: Any) -> dict[str, float]:
            return {token: float(value) for token, value in choice["logprobs"]["top_logprobs"][0].items()}

        return self._patiently(lambda: self._complete(model, prompt, body, read))

    def load(self, model: ServedModel) -> None:
        self._patiently(lambda: self._load(model))

    def unload(self, name: str) -> None:
        """Tries once, since a server that has stopped has forgotten the adapter anyway."""
        with suppress(Failure, openai.APIStatusError):
            self._request("/unload_lora_adapter", {"lora_name": name}, _UNLOAD_SECONDS)

    def _require_base(self) -> None:
        try:
            text = self._request("/models")
        except openai.APIStatusError as error:
            raise self._failure(error) from None
        self._has_answered = True
        try:
            bases = [card["id"] for card in json.loads(text)["data"] if not card.get("parent")]
        except (ValueError, LookupError, TypeError, AttributeError):
            raise Failure("fatal", "it gives no list of models; check `url`, which ends in /v1") from None
        if self.server.name not in bases:
            served = self._quoted(", ".join(map(str, bases)))
            raise Failure("fatal", f"it serves {served}; set `name` to the one that is this model's base")

    def _complete(
        self, model: ServedModel, prompt: list[int], settings: dict[str, Any], read: Callable[[Any], T]
    ) -> T:
        body = (
            self.server.extra_body | _WHOLE_DISTRIBUTION | settings | {"model": model.name, "prompt": prompt}
        )
        body |= {"ignore_eos": True, "return_token_ids": True, "return_tokens_as_token_ids": True}
        try:
            text = self._request("/completions", body)
        except openai.APIStatusError as error:
            if error.status_code == 404 and model.adapter:
                self._require_base()
                self._load(model)
                raise Failure("busy", "it had lost the adapter, as after a restart") from None
            raise self._explained_completion(error, len(prompt) + settings["max_tokens"]) from None
        try:
            choice = json.loads(text)["choices"][0]
            if choice.get("token_ids") is None:
                raise Failure("fatal", "its replies have no token ids; use vLLM 0.10.2 or later")
            return read(choice)
        except (ValueError, LookupError, TypeError, AttributeError):
            raise Failure("error", f"its reply is no completion ({self._quoted(text)})") from None

    def _explained_completion(self, error: openai.APIStatusError, tokens: int) -> Failure:
        if error.status_code not in (400, 413, 422):
            return self._failure(error)
        advice = "check that it runs this model's base, and any `extra_body`"
        if re.search("context length|max_model_len|model length", summary := self._summary(error)):
            advice = f"start it with a `--max-model-len` of at least {tokens}, or lower `max_new_tokens`"
        return Failure("fatal", f"it replies {summary}; {advice}")

    def _load(self, model: ServedModel) -> None:
        try:
            self._request("/load_lora_adapter", {"lora_name": model.name, "lora_path": str(model.adapter)})
        except openai.APIStatusError as error:
            # Another thread or process may have been first. No two adapters have the same name.
            if "already been loaded" not in str(error.body):
                raise self._explained_load(error, model) from None

    def _explained_load(self, error: openai.APIStatusError, model: ServedModel) -> Failure:
        """vLLM gives most of these faults the status 500, so only the message tells them apart."""
        message = str(error.body)
        if re.search("No adapter found|No such file|Permission denied", message):
            reason = f"it cannot read {model.adapter}; run it where it can read that folder, at that path"
        elif error.status_code in (404, 405):
            reason = (
                "it loads no adapters; start it with VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 and `--enable-lora`"
            )
        elif rank := re.search(r"rank (\d+) is greater than max_lora_rank", message):
            reason = f"the adapter's rank is too high for it; start it with `--max-lora-rank {rank[1]}`"
        elif re.search("LoRA is not enabled|lora_manager", message):
            reason = "it runs no adapters; start it with `--enable-lora`"
        elif "expected target modules" in message:
            reason = (
                f"it cannot adapt some of the layers ({self._summary(error)}); "
                "put those in `adapter.ignore`, or remove the key"
            )
        else:
            return self._failure(error)
        return Failure("fatal", reason)

    def _patiently(self, send: Callable[[], T]) -> T:
        def gives_up(attempt: RetryCallState) -> bool:
            most = self.server.retries if self._has_answered else _RETRIES_BEFORE_CONTACT
            return attempt.attempt_number > min(most, self.server.retries)

        retrying = Retrying(
            retry=retry_if_exception(self._may_pass),
            stop=gives_up,
            wait=wait_exponential(FIRST_PAUSE, _LONGEST_PAUSE) + wait_random(0, FIRST_PAUSE),
            before_sleep=self._log_pause,
            sleep=self._pause,
            reraise=True,
        )
        try:
            return retrying(send)
        except Failure as failure:
            advice = {
                "fatal": "",
                "unreachable": "; start it with `vllm serve`, or correct `url`",
                "timeout": "; raise `timeout`, or lower `concurrency`",
            }.get(failure.kind, "; see the server's log")
            raise self.error(f"{failure.reason}{advice}. Then run again to carry on") from None

    def _may_pass(self, error: BaseException) -> bool:
        return isinstance(error, Failure) and error.kind != "fatal" and not self._closed.is_set()

    def _pause(self, seconds: float) -> None:
        if self._closed.wait(seconds):
            raise Failure("fatal", "it is no longer asked")

    def _log_pause(self, attempt: Any) -> None:
        if (failure := attempt.outcome.exception()).kind not in self._logged_kinds:
            self._logged_kinds.add(failure.kind)
            self.log(f"Asking {self.server.name} again after a pause: {failure.reason}.")


def _completion(choice: Any) -> Completion:
    tokens, logprobs = map(int, choice["token_ids"]), map(float, choice["logprobs"]["token_logprobs"])
    completion = Completion(list(tokens), list(logprobs))
    if not 0 < len(completion.tokens) == len(completion.logprobs):
        raise ValueError
    return completion
