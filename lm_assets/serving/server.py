"""OpenAI's chat completions and list of models, over HTTP."""

import asyncio
import json
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from lm_assets.errors import first_line
from lm_assets.serving.access import check_caller
from lm_assets.serving.api_errors import ApiError
from lm_assets.serving.chat_model import ChatModel
from lm_assets.serving.completion import Completion
from lm_assets.serving.following import Following
from lm_assets.serving.parameters import Parameters
from lm_assets.serving.request_images import IMAGE_BODY_BYTES

_BODY_BYTES, _BYTES_PER_TOKEN = 1 << 20, 16
_GRACE_SECONDS = 5


class Server(uvicorn.Server):
    def __init__(self, served: list[Following], key: str, queue: int) -> None:
        """`queue` is the most requests that may wait for a place in a batch."""
        self.served, self.log = {following.ref: following for following in served}, served[0].log
        self.key, self.places = key, served[0].batch_size + queue
        self.taken, self._started = 0, int(time.time())
        routes = [
            Route("/health", _health),
            Route("/v1/models", self._guarded(self._models)),
            Route("/v1/models/{name:path}", self._guarded(self._models)),
            Route("/v1/chat/completions", self._guarded(self._chat), methods=["POST"]),
        ]
        app = Starlette(routes=routes, exception_handlers={HTTPException: _no_route})
        options: dict[str, Any] = {"log_level": "critical", "lifespan": "off", "ws": "none"}
        super().__init__(uvicorn.Config(app, timeout_graceful_shutdown=_GRACE_SECONDS, **options))

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await super().shutdown(sockets)
        self.log("Stopped.")

    def _guarded(self, handle: Callable[[Request], Awaitable[ASGIApp]]) -> Callable[[Request], Any]:
        async def endpoint(request: Request) -> ASGIApp:
            try:
                check_caller(request.headers, self.key)
                return await handle(request)
            except ClientDisconnect:
                return Response()
            except Exception as error:
                return self._api_error(error).response()

        return endpoint

    def _api_error(self, error: Exception) -> ApiError:
        if isinstance(error, ApiError):
            return error
        self.log(message := f"A request failed: {type(error).__name__}: {first_line(error)}")
        return ApiError(500, message)

    async def _model(self, name: str) -> tuple[str, ChatModel]:
        """The served name and the current model for a name, which may also be a model's fingerprint."""
        for ref in [name] if name in self.served else self.served:
            model = await run_in_threadpool(self.served[ref].current)
            if name in (ref, model.fingerprint):
                return ref, model
        names = ", ".join(f"`{ref}`" for ref in self.served)
        message = f"This server has the model{'s' * (len(self.served) > 1)} {names}, and not `{name}`."
        raise ApiError(404, message, "model", "model_not_found")

    async def _models(self, request: Request) -> ASGIApp:
        if request.path_params:
            return JSONResponse(await self._entry(request.path_params["name"]))
        return JSONResponse({"object": "list", "data": [await self._entry(ref) for ref in self.served]})

    async def _entry(self, name: str) -> dict[str, Any]:
        ref, model = await self._model(name)
        return {
            "id": ref,
            "object": "model",
            "created": self._started,
            "owned_by": "lm-assets",
            "fingerprint": model.fingerprint,
            "max_model_len": model.context,
        }

    async def _chat(self, request: Request) -> ASGIApp:
        context = max(following.model.context for following in self.served.values())
        body, most = bytearray(), _BODY_BYTES + _BYTES_PER_TOKEN * context
        most += IMAGE_BODY_BYTES * any(following.model.vision for following in self.served.values())
        async for chunk in request.stream():
            body += chunk
            if len(body) > most:
                message = f"The request has more than the limit of {most:,} bytes; shorten it."
                raise ApiError(400, message, "messages", "context_length_exceeded")
        asked = await run_in_threadpool(Parameters.read, bytes(body))
        if self.taken >= self.places:
            raise ApiError(429, "The queue is full; try again.", code="rate_limit_exceeded")
        self.taken += 1

        async def respond(scope: Scope, receive: Receive, send: Send) -> None:
            # With the body read, all that is left to receive is the news that the client has gone.
            tasks = [*map(asyncio.ensure_future, (self._answer(asked, scope, receive, send), receive()))]
            try:
                await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            finally:
                self.taken -= 1
                for task in tasks:
                    task.cancel()

        return respond

    async def _answer(self, asked: Parameters, scope: Scope, receive: Receive, send: Send) -> None:
        completion = None
        try:
            _, model = await self._model(asked.model)
            completion = await run_in_threadpool(Completion, model, asked)
            completion.start()
            if asked.stream:
                headers = {"Cache-Control": "no-cache"}
                response: Response = StreamingResponse(
                    self._events(completion), 200, headers, "text/event-stream"
                )
            else:
                response = Response(json.dumps(await completion.response()), media_type="application/json")
            with suppress(ClientDisconnect):
                await response(scope, receive, send)
        except Exception as error:
            await self._api_error(error).response()(scope, receive, send)
        finally:
            if completion:
                completion.abandon()

    async def _events(self, completion: Completion) -> AsyncIterator[str]:
        try:
            async for chunk in completion.chunks():
                yield f"data: {json.dumps(chunk)}\n\n"
        except Exception as error:
            yield f"data: {json.dumps(self._api_error(error).body)}\n\n"
        yield "data: [DONE]\n\n"


async def _health(request: Request) -> Response:
    return JSONResponse({"status": "ok"})


def _no_route(request: Request, error: Any) -> Response:
    message = f"{error.detail}. This server has POST /v1/chat/completions, GET /v1/models and GET /health."
    return ApiError(error.status_code, message).response()
