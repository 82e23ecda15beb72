"""The routes, and what they share: limits, errors, streaming, and cancelling for a client that has left."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncGenerator, Awaitable
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from litert_executor.engine.engine import Engine
from litert_executor.server import access, store, wire
from litert_executor.server.body import BodyReader, parsed
from litert_executor.server.chat import ChatCompletion
from litert_executor.server.completions import Completion
from litert_executor.server.errors import ApiError
from litert_executor.server.exchange import Exchange
from litert_executor.server.generation import Generator
from litert_executor.server.responses import ModelResponse

_LOGGER = logging.getLogger(__name__)
MOST_REQUESTS = 64  # that run or wait
_EXCHANGES = {"/v1/chat/completions": ChatCompletion, "/v1/completions": Completion, "/v1/responses": ModelResponse}


def application(
    engine: Engine,
    name: str,
    rules: access.Rules,
    *,
    shares_drafts: bool = False,
    shares_prefixes: bool = False,
    store_megabytes: float = store.DEFAULT_MEGABYTES,
) -> ASGIApp:
    responses = store.ResponseStore(int(store_megabytes * 1e6))
    generator = Generator(engine, name, responses, shares_drafts=shares_drafts, shares_prefixes=shares_prefixes)
    places, bodies = asyncio.Semaphore(MOST_REQUESTS), BodyReader()
    model = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "litert-executor"}
    model["max_model_len"] = engine.executor.context

    async def one_model(request: Request) -> Response:
        if request.path_params["id"] != name:
            return ApiError(404, f"This server has only the model {name}.", code="model_not_found").response()
        return wire.json_response(model)

    async def refusal(request: Request, error: Any) -> Response:
        message = f"{error.detail}: {request.method} {request.url.path}. The API is at {', '.join(_EXCHANGES)}."
        return ApiError(error.status_code, message).response()

    routes = [
        Route(path, _Endpoint(kind, generator, places, bodies), methods=["POST"]) for path, kind in _EXCHANGES.items()
    ]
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
    def __init__(
        self, kind: type[Exchange], generator: Generator, places: asyncio.Semaphore, bodies: BodyReader
    ) -> None:
        self._kind, self._generator = kind, generator
        self._places, self._bodies = places, bodies

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async with contextlib.AsyncExitStack() as held:
                self._check_room()
                async with self._bodies.reading(Request(scope, receive)) as body:
                    self._check_room()  # a place is taken only now, so that slow senders keep nobody out
                    await held.enter_async_context(self._places)
                    exchange = await asyncio.to_thread(self._exchange, body)
                if isinstance(exchange, ApiError):
                    raise exchange
                await _until_disconnect(_answer(exchange, scope, send), receive)
        except ApiError as error:
            await error.response()(scope, receive, send)
        except ClientDisconnect:
            pass

    def _check_room(self) -> None:
        if self._places.locked():
            raise ApiError(429, f"{MOST_REQUESTS} requests are open already. Try again later.", code="queue_full")

    def _exchange(self, body: bytearray) -> Exchange | ApiError:
        """Returns a refusal without its traceback, whose frames would keep the parsed request until a collection."""
        try:
            return self._kind(parsed(body), self._generator)
        except Exception as error:
            return _api_error(error).detached()


async def _until_disconnect(answer: Awaitable[None], receive: Receive) -> None:
    """After the body, `receive` returns only when the client has left."""
    tasks: list[asyncio.Future[Any]] = [asyncio.ensure_future(answer), asyncio.ensure_future(receive())]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


async def _answer(exchange: Exchange, scope: Scope, send: Send) -> None:
    if exchange.streams:
        async with contextlib.aclosing(_events(exchange)) as events:
            headers = {"Cache-Control": "no-cache"}
            await StreamingResponse(events, 200, headers, "text/event-stream").stream_response(send)
        return
    try:
        response = wire.json_response(await exchange.whole())
    except Exception as error:
        response = _api_error(error).response()
    await response(scope, asyncio.Future, send)


async def _events(exchange: Exchange) -> AsyncGenerator[bytes, None]:
    try:
        async with contextlib.aclosing(exchange.events()) as events:
            async for event in events:
                yield wire.event(event)
    except Exception as error:  # the status has gone out already
        yield wire.event(exchange.error_event(_api_error(error)))
    else:
        yield exchange.ENDING


def _api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    # Its message could quote the prompt, so the log gets only its kind and its place.
    _LOGGER.error("A request failed.", exc_info=(type(error), Exception(type(error).__name__), error.__traceback__))
    return ApiError(500, f"The server failed with {type(error).__name__}. Its log says where.")
