"""One chat completion, from its parameters to one response or a stream of chunks."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from lm_assets.data.limits import BadRow
from lm_assets.data.output.json_schema import BadSchema
from lm_assets.data.records.conversations import conversation
from lm_assets.data.records.record import Message
from lm_assets.inference.call_syntax import Call
from lm_assets.inference.reply_form import Parts
from lm_assets.inference.sampling import Answer
from lm_assets.inference.strict_tools import BadTool, is_held
from lm_assets.serving.api_errors import ApiError
from lm_assets.serving.chat_model import ChatModel, Prompt, Reply, TooLong
from lm_assets.serving.parameters import Parameters
from lm_assets.serving.request_images import RequestImages

_Event = tuple[int, int, list[int], bool, Exception | None]
"""A choice's index, its count of tokens, its latest token, whether it is done, and any error."""
_LEAST_LOGPROB = -9999.0
"""JSON has no infinity."""


class Completion:
    def __init__(self, model: ChatModel, asked: Parameters) -> None:
        self._model, self._asked, self._prompt = model, asked, _prompt(model, asked)
        requests = asked.requests(self._prompt.ids, model.context, model.weights.vocabulary)
        self._answers = [Answer(model.request(self._prompt, request)) for request in requests]
        if asked.logprobs:
            model.format.token_bytes(0)  # The first call is slow, and must not hold up the event loop.
        self._replies = [Reply(model, self._prompt, asked.stop) for _ in self._answers]
        self._parts = [Parts() for _ in self._answers]
        self._finished: dict[int, str] = {}
        self._written = 0
        self._reported = [0] * asked.n
        """For each choice, the place of the first token whose log-probability may still be sent."""
        self._events: asyncio.Queue[_Event] = asyncio.Queue()
        self._header = {
            "id": f"chatcmpl-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": asked.model,
            "system_fingerprint": model.fingerprint,
        }

    def start(self) -> None:
        loop = asyncio.get_running_loop()

        def listen(answer: Answer, error: Exception | None) -> None:
            event = (self._answers.index(answer), len(answer.tokens), answer.tokens[-1:], answer.done, error)
            with suppress(RuntimeError):  # The server has stopped.
                loop.call_soon_threadsafe(self._events.put_nowait, event)

        self._model.weights.scheduler.submit(self._answers, listen)

    def abandon(self) -> None:
        for answer in self._answers:
            answer.abandoned = True

    async def response(self) -> dict[str, Any]:
        async for _ in self._changes():
            pass
        choices = []
        for index, parts in enumerate(self._parts):
            message = {"role": "assistant", "content": None if parts.calls else ""} | _delta(Parts(), parts)
            choices.append(self._choice(index) | {"message": message, "logprobs": self._logprobs(index)})
        return self._header | {"object": "chat.completion", "choices": choices, "usage": self._usage()}

    async def chunks(self) -> AsyncIterator[dict[str, Any]]:
        header = self._header | {"object": "chat.completion.chunk"}
        for index in range(self._asked.n):
            opening = {"role": "assistant", "content": ""}
            yield header | {"choices": [self._choice(index) | {"delta": opening}]}
        async for index, before in self._changes():
            if delta := _delta(before, self._parts[index]):
                if calls := delta.get("tool_calls"):
                    delta["tool_calls"] = [{"index": at} | call for at, call in enumerate(calls)]
                change = {"delta": delta, "logprobs": self._logprobs(index), "finish_reason": None}
                yield header | {"choices": [self._choice(index) | change]}
            if index in self._finished:
                yield header | {"choices": [self._choice(index) | {"delta": {}}]}
        if self._asked.stream_options.include_usage:
            yield header | {"choices": [], "usage": self._usage()}

    async def _changes(self) -> AsyncIterator[tuple[int, Parts]]:
        """Yields after each token: its choice's index, and that choice's parts before the token."""
        while len(self._finished) < len(self._answers):
            index, count, latest, done, error = await self._events.get()
            if error:
                raise error
            reply, before = self._replies[index], self._parts[index]
            new = latest if count > len(reply.tokens) else []  # A stop token adds none.
            if index not in self._finished and (new or done):
                stuck = not new and self._answers[index].stuck
                self._written += not stuck
                self._parts[index] = reply.add(new, done)
                if done or reply.stopped:
                    self._finish(index, ran_out=done and (bool(new) or stuck))
                yield index, before

    def _finish(self, index: int, ran_out: bool) -> None:
        """`ran_out` says that the answer ended without a stop token."""
        self._answers[index].abandoned = True
        choice, check, parts = self._asked.choice, self._prompt.check, self._parts[index]
        cut_off = ran_out and (choice.required or not self._replies[index].stopped)
        if not choice.parallel:
            del parts.calls[1:]
        if check and (fault := check.call_fault(replace(parts, cut_off=cut_off))):
            raise ApiError(400, f"The model {fault}.", "tools", "tool_use_failed")
        obeyed = parts.calls and choice.name in (None, parts.calls[0].name)
        if choice.required and not (obeyed or cut_off):
            message = "The model was made to start a tool call, and did not write a valid one."
            raise ApiError(400, message, "tool_choice", "tool_use_failed")
        # A stop string may have cut a label or a JSON value short.
        cut_off = cut_off or bool(check and not parts.calls and not check.fits(parts.content))
        self._finished[index] = "length" if cut_off else "tool_calls" if parts.calls else "stop"

    def _choice(self, index: int) -> dict[str, Any]:
        return {"index": index, "logprobs": None, "finish_reason": self._finished.get(index)}

    def _logprobs(self, index: int) -> dict[str, Any] | None:
        """For those tokens of the content that have not been reported yet."""
        if not self._asked.logprobs:
            return None
        answer, places = self._answers[index], self._replies[index].content_tokens(self._parts[index])
        entries = [
            self._token(answer.tokens[at], answer.logprobs[at].chosen)
            | {"top_logprobs": [self._token(*rival) for rival in answer.logprobs[at].top]}
            for at in range(max(places.start, self._reported[index]), places.stop)
        ]
        self._reported[index] = max(self._reported[index], places.stop)
        return {"content": entries, "refusal": None}

    def _token(self, token: int, logprob: float) -> dict[str, Any]:
        spelling = self._model.format.token_bytes(token)
        text = spelling.decode(errors="backslashreplace")
        return {"token": text, "logprob": max(logprob, _LEAST_LOGPROB), "bytes": list(spelling)}

    def _usage(self) -> dict[str, Any]:
        given, written = len(self._prompt.ids), self._written
        counts = {"prompt_tokens": given, "completion_tokens": written, "total_tokens": given + written}
        return counts | {"prompt_tokens_details": {"cached_tokens": self._answers[0].cached_tokens}}


def _prompt(model: ChatModel, asked: Parameters) -> Prompt:
    tools = asked.tools if asked.tool_choice != "none" else None
    if tools and not model.form.calls:
        raise ApiError(400, "This model's chat template has no place for tool calls.", "tools")
    output, choice = asked.output(model.output), asked.choice
    needs_cue = choice.required and not is_held(output, tools)
    cue = model.form.calls.opening(choice.name) if model.form.calls and needs_cue else ""
    images = RequestImages()
    try:  # The parser needs a final assistant turn, so add a placeholder.
        turns = [*map(_as_context, map(images.marked, asked.messages)), {"role": "assistant", "content": "?"}]
        record = conversation(turns, "", tools, set())
        assert record.messages
        messages = record.messages[:-1]
        if images.urls:
            model.require_sight()
            messages = images.attached(messages)
        return model.held(model.prompt(messages, record.tools, cue, images.pictures), output, choice)
    except TooLong as fault:
        raise ApiError(400, f"The conversation {fault}.", "messages", "context_length_exceeded") from None
    except BadTool as fault:
        raise ApiError(400, f"`tools`: {fault}.", "tools") from None
    except BadRow as fault:  # Its fix is advice for a recipe.
        raise ApiError(400, f"`messages`: {fault.cause}.", "messages") from None
    except BadSchema as fault:
        name = "tools" if tools and not asked.response_format else "response_format"
        raise ApiError(400, f"`{name}`: the schema {fault}.", name) from None


def _as_context(message: Message) -> Message:
    """Marks an earlier reply as untrained, so that it may be empty, as when it was cut off in reasoning."""
    if message.get("role") != "assistant":
        return message
    has_content = message.get("content") or message.get("tool_calls") or message.get("function_call")
    return (message if has_content else {"role": "assistant", "content": ""}) | {"weight": 0}


def _delta(before: Parts, now: Parts) -> dict[str, Any]:
    reasoning, content = now.since(before)
    delta = {"reasoning_content": reasoning, "content": content, "tool_calls": [*map(_tool_call, now.calls)]}
    return {key: value for key, value in delta.items() if value}


def _tool_call(call: Call) -> dict[str, Any]:
    """Some templates take only ids of nine letters and digits."""
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    return {"id": f"c{secrets.token_hex(4)}", "type": "function", "function": function}
