"""The routes, and what they share: limits, errors, streaming, and cancelling for a client that has left."""

import asyncio
import contextlib
import json
import logging
import time
from collections.abc import AsyncGenerator
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from litert_executor.engine.engine import Engine
from litert_executor.errors import Error
from litert_executor.server import access, wire
from litert_executor.server.chat import ChatCompletion
from litert_executor.server.completions import Completion
from litert_executor.server.errors import ApiError
from litert_executor.server.exchange import Exchange
from litert_executor.server.generation import Generator
from litert_executor.server.responses import ModelResponse

_LOGGER = logging.getLogger(__name__)
MOST_BODY_BYTES = 8 << 20
MOST_REQUESTS = 64  # that run or wait
_BODY_SECONDS = 60  # so that a client that sends nothing does not hold its place for ever
_EXCHANGES = {"/v1/chat/completions": ChatCompletion, "/v1/completions": Completion, "/v1/responses": ModelResponse}


def application(engine: Engine, name: str, rules: access.Rules, *, shares_drafts: bool = False) -> ASGIApp:
    generator, places = Generator(engine, name, shares_drafts=shares_drafts), asyncio.Semaphore(MOST_REQUESTS)
    model = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "litert-executor"}
    model["max_model_len"] = engine.executor.context

    async def one_model(request: Request) -> Response:
        if request.path_params["id"] != name:
            return ApiError(404, f"This server has only the model {name}.", code="model_not_found").response()
        return wire.json_response(model)

    async def refusal(request: Request, error: Any) -> Response:
        message = f"{error.detail}: {request.method} {request.url.path}. The API is at {', '.join(_EXCHANGES)}."
        return ApiError(error.status_code, message).response()

    routes = [Route(path, _Endpoint(kind, generator, places), methods=["POST"]) for path, kind in _EXCHANGES.items()]
    routes += [
        Route(access.HEALTH, wire.json_response({"status": "ok"}), methods=["GET"]),
        Route("/v1/models", wire.json_response({"object": "list", "data": [model]}), methods=["GET"]),
        Route("/v1/models/{id:path}", one_model),
    ]
    keyed = access.guarded(Starlette(routes=routes, exception_handlers={HTTPException: refusal}), rules, by_key=True)
    if rules.origins:  # a browser's preflight has no key
        keyed = CORSMiddleware(keyed, list(rules.origins), allow_methods=["GET", "POST"], allow_headers=["*"])
    return access.guarded(keyed, rules, by_key=False)


class _Endpoint:
    def __init__(self, kind: type[Exchange], generator: Generator, places: asyncio.Semaphore) -> None:
        self._kind, self._generator, self._places = kind, generator, places

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if self._places.locked():
                raise ApiError(429, f"{MOST_REQUESTS} requests are open already. Try again later.", code="queue_full")
            async with self._places:
                body = await _body(Request(scope, receive))
                tasks = [asyncio.ensure_future(one) for one in (self._answer(body, scope, send), receive())]
                try:  # after the body, `receive` returns only when the client has left
                    await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                finally:
                    for task in tasks:
                        task.cancel()
                    await asyncio.wait(tasks)
        except ApiError as error:
            await error.response()(scope, receive, send)
        except ClientDisconnect:
            pass

    async def _answer(self, body: bytes, scope: Scope, send: Send) -> None:
        try:
            exchange = await asyncio.to_thread(self._kind, _parsed(body), self._generator)
            if exchange.streams:
                async with contextlib.aclosing(self._events(exchange)) as events:
                    headers = {"Cache-Control": "no-cache"}
                    await StreamingResponse(events, 200, headers, "text/event-stream").stream_response(send)
                return
            response = wire.json_response(await exchange.whole())
        except Exception as error:
            response = self._api_error(error).response()
        await response(scope, asyncio.Future, send)

    async def _events(self, exchange: Exchange) -> AsyncGenerator[bytes, None]:
        try:
            async with contextlib.aclosing(exchange.events()) as events:
                async for event in events:
                    yield wire.event(event)
        except Exception as error:  # the status has gone out already
            yield wire.event(exchange.error_event(self._api_error(error)))
        else:
            yield exchange.ENDING

    def _api_error(self, error: Exception) -> ApiError:
        if isinstance(error, ApiError):
            return error
        if isinstance(error, Error):
            return ApiError.of(error, self._kind.FIELDS)
        # Its message could quote the prompt, so the log gets only its kind and its place.
        _LOGGER.error("A request failed.", exc_info=(type(error), Exception(type(error).__name__), error.__traceback__))
        return ApiError(500, f"The server failed with {type(error).__name__}. Its log says where.")


async def _body(request: Request) -> bytes:
    too_large, body = ApiError(413, f"The request has over {MOST_BODY_BYTES >> 20} MB. Shorten it."), bytearray()
    if int(request.headers.get("content-length", 0)) > MOST_BODY_BYTES:
        raise too_large
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for part in request.stream():
                body += part
                if len(body) > MOST_BODY_BYTES:
                    raise too_large
    except TimeoutError:
        raise ApiError(408, f"The request did not arrive within {_BODY_SECONDS} seconds.") from None
    return bytes(body)


def _parsed(body: bytes) -> dict[str, Any]:
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"The request is not JSON: {getattr(error, 'msg', type(error).__name__)}.") from None
    if not isinstance(fields, dict):
        raise ApiError(400, "The request must be a JSON object.")
    return fields
