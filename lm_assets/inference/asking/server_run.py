"""Sends many requests to a server, a few at once, and tries again what fails."""

import threading
import time
from collections import deque
from collections.abc import Mapping
from typing import Any

from tenacity import Retrying, retry_if_exception, wait_exponential, wait_random

from lm_assets.errors import UserError
from lm_assets.inference.asking.chat_client import ChatClient, Refusal
from lm_assets.inference.asking.exchange import ChatReply, ChatRequest
from lm_assets.inference.asking.http_client import Failure
from lm_assets.inference.asking.reply_cache import ReplyCache
from lm_assets.progress import Log, Progress, duration
from lm_assets.recipe.schema.named_model import Server

FIRST_PAUSE = 0.5
_LONGEST_PAUSE, _LONGEST_RETRY_AFTER = 30, 300
# How often one request is sent while its replies are empty or cut off, and while it times out.
_MOST_UNUSABLE_REPLIES, _MOST_TIMEOUTS = 3, 2
# With no reply in between, so many requests that fail for good, or are refused, end the run.
_FAILURES_IN_A_ROW, _FIRST_REFUSALS = 3, 50
# So many replies in a row that the server breaks off end it too.
_BROKEN_OFF_IN_A_ROW = 10
# After so many refusals that give no known cause, the server is asked a question that no model would refuse.
_MOST_DOUBTFUL_REFUSALS = 10
_HARMLESS = [{"role": "user", "content": "Say OK."}]


class ServerRun:
    def __init__(
        self, server: Server, recipe_key: str, kept: ReplyCache, log: Log, pictures: Mapping[str, bytes] = {}
    ) -> None:
        """`pictures` has the bytes of the requests' images, by their hashes."""
        self._pictures = pictures
        self.server, self.recipe_key, self.kept, self.log = server, recipe_key, kept, log
        self._stop, self._lock = threading.Event(), threading.Lock()
        self._unusable: list[tuple[ChatRequest, ChatReply]] = []
        self._error: BaseException | None = None
        self._answered = self._failed_in_a_row = self._broken_off_in_a_row = 0
        self._doubtful: list[tuple[float, ChatRequest]] = []
        """Refusals that may be about the server and not the prompt, each with the time at which it came."""
        self._resume_at = 0.0
        self._logged_kinds: set[str] = set()

    def ask(self, requests: list[ChatRequest], known: bool) -> dict[str, ChatReply]:
        """Returns the replies that are not kept. `known` says that this server has answered before."""
        self._client = ChatClient(self.server, self.recipe_key, self.log, self._pictures)
        self._waiting = deque(requests)
        self._progress, self._known = Progress(self.log, f"Asking {self.server.name}", len(requests)), known
        # Daemons, so that Ctrl-C does not wait for a server that hangs.
        threads = [
            threading.Thread(target=self._work, daemon=True) for _ in requests[: self.server.concurrency]
        ]
        try:
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
            if not self._error:
                self._check_doubtful(1)
        except Failure as failure:
            self._error = failure
        finally:
            self._stop.set()
        self._client.close()
        if isinstance(self._error, Failure):
            raise UserError(
                f"{self.recipe_key}: {self.server.name} at {self.server.address} has left "
                f"{len(self.kept.missing(requests)):,} of {len(requests):,} requests unanswered: "
                f"{self._error.reason}. Every answer so far is kept; run again to ask for the rest."
            )
        if self._error:
            raise self._error
        # Only now, since a server that is about to die may give empty replies to anything.
        self.kept.add(pair for pair in self._unusable if not pair[1].detail)
        return {request.key: reply for request, reply in self._unusable if reply.detail}

    def _work(self) -> None:
        while request := self._next():
            try:
                self._record(request, self._reply(request))
                self._check_doubtful(_MOST_DOUBTFUL_REFUSALS)
            except BaseException as error:
                with self._lock:
                    if not self._stop.is_set() or not isinstance(error, Failure):
                        self._error = error
                    self._failed_in_a_row += 1
                    transient = isinstance(error, Failure) and error.kind in ("error", "timeout")
                    if not transient or self._failed_in_a_row >= _FAILURES_IN_A_ROW:
                        self._stop.set()

    def _next(self) -> ChatRequest | None:
        with self._lock:
            return self._waiting.popleft() if self._waiting and not self._stop.is_set() else None

    def _reply(self, request: ChatRequest) -> ChatReply:
        """Sends a request again after a reply that is of no use."""
        try:
            for _ in range(_MOST_UNUSABLE_REPLIES):
                if _is_final(request, reply := self._send_patiently(request)):
                    break
        except Refusal as refusal:
            if not refusal.of_prompt:
                with self._lock:
                    self._doubtful.append((time.monotonic(), request))
            return ChatReply(fault="refused", detail=refusal.summary)
        return reply

    def _check_doubtful(self, least: int) -> None:
        """Raises `Failure` if the server refuses whatever it is asked, as it does for an empty account.

        A refusal is put down to its prompt only once the server has answered a request that was sent later.
        """
        with self._lock:
            if len(self._doubtful) < least:
                return
            _, request = self._doubtful[-1]
        try:
            self._send_patiently(ChatRequest(_HARMLESS, None, request.max_new_tokens, request.temperature))
        except Refusal as refusal:
            raise Failure("fatal", f"it refuses every request ({refusal.summary})") from None

    def _send_patiently(self, request: ChatRequest) -> ChatReply:
        """Sends a request again after a failure that may pass."""
        failures, timeouts, answered = 0, 0, self._answered

        def is_transient(error: BaseException) -> bool:
            nonlocal failures, timeouts, answered
            if not isinstance(error, Failure):
                return False
            # A rate limit does not use up the retries while other requests get through.
            failures = 1 if error.kind == "busy" and self._answered > answered else failures + 1
            answered, timeouts = self._answered, timeouts + (error.kind == "timeout")
            return error.kind != "fatal" and failures <= self.server.retries and timeouts < _MOST_TIMEOUTS

        retrying = Retrying(
            retry=retry_if_exception(is_transient),
            wait=wait_exponential(FIRST_PAUSE, _LONGEST_PAUSE) + wait_random(0, FIRST_PAUSE),
            before_sleep=self._pause_others,
            sleep=self._stop.wait,  # type: ignore[arg-type]
        )
        return retrying(self._send, request)

    def _send(self, request: ChatRequest) -> ChatReply:
        while not self._stop.wait(self._resume_at - time.monotonic()):
            if self._resume_at <= (sent := time.monotonic()):  # Another request may lengthen the pause.
                reply = self._client.ask(request)
                with self._lock:
                    self._doubtful = [entry for entry in self._doubtful if entry[0] > sent]
                return reply
        raise Failure("fatal", "it was stopped")

    def _pause_others(self, attempt: Any) -> None:
        """Makes every request wait for as long as the failed one's `Retry-After` says."""
        failure = attempt.outcome.exception()
        if failure.retry_after > _LONGEST_RETRY_AFTER:
            wait = duration(min(failure.retry_after, 1e6))
            raise Failure("fatal", f"{failure.reason}, and asks to wait {wait}")
        with self._lock:
            self._resume_at = max(self._resume_at, time.monotonic() + failure.retry_after)
            if failure.kind not in self._logged_kinds:
                self._logged_kinds.add(failure.kind)
                self.log(f"Asking {self.server.name} again after a pause: {failure.reason}.")

    def _record(self, request: ChatRequest, reply: ChatReply) -> None:
        if keep := _is_final(request, reply) and not reply.detail:
            self.kept.add([(request, reply)])
        with self._lock:
            self._answered, self._failed_in_a_row = self._answered + 1, 0
            self._known |= reply.fault != "refused"
            if not keep:
                self._unusable.append((request, reply))
            self._progress.update(self._answered, f"{self._answered:,} of {self._progress.total:,.0f}")
            if not self._known and self._answered >= min(_FIRST_REFUSALS, self._progress.total):
                raise Failure("fatal", f"it refuses every request ({reply.detail})")
            broken_off = reply.fault == "cut off" and reply.detail
            self._broken_off_in_a_row = self._broken_off_in_a_row + 1 if broken_off else 0
            if self._broken_off_in_a_row >= _BROKEN_OFF_IN_A_ROW:
                raise Failure(
                    "fatal", f"its replies end with {reply.detail}, which is not that of a whole one"
                )


def _is_final(request: ChatRequest, reply: ChatReply) -> bool:
    """Whether asking again is pointless. A reply that used all of its tokens would likely do so again."""
    return reply.fault in (None, "a refusal", "refused") or reply.tokens >= request.max_new_tokens
