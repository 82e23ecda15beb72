"""The ASGI application: its routes, and a request's way from its body to its answer."""

import asyncio
import contextlib
import json
import logging
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from typing import Any, TypeVar

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from litert_executor.engine.engine import Engine
from litert_executor.server import access, limits, store
from litert_executor.server.chat import ChatHandler
from litert_executor.server.completions import CompletionHandler
from litert_executor.server.generation import Generator
from litert_executor.server.handler import Handler
from litert_executor.server.protocol import ApiError, Json, json_response
from litert_executor.server.responses import ResponseHandler

_LOGGER = logging.getLogger(__name__)
_Value = TypeVar("_Value")
_HANDLERS: dict[str, type[Handler[Any]]] = {
    "/v1/chat/completions": ChatHandler,
    "/v1/completions": CompletionHandler,
    "/v1/responses": ResponseHandler,
}


def application(
    engine: Engine,
    name: str,
    rules: access.AccessRules,
    *,
    shares_drafts: bool = False,
    shares_prefixes: bool = False,
    store_megabytes: float = store.DEFAULT_MEGABYTES,
) -> ASGIApp:
    """OpenAI's API over one engine, whose model clients see as `name`."""
    responses = store.ResponseStore(int(store_megabytes * 1e6))
    generator = Generator(engine, name, responses, shares_drafts=shares_drafts, shares_prefixes=shares_prefixes)
    endpoint = _Endpoint(generator)
    model = {
        "id": name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "litert-executor",
        "max_model_len": engine.executor.context,
    }

    async def retrieve_model(request: Request) -> Response:
        if request.path_params["id"] != name:
            return ApiError(404, f"This server has only the model {name}.", code="model_not_found").response()
        return json_response(model)

    async def unknown_route(request: Request, error: Any) -> Response:
        message = f"{error.detail}: {request.method} {request.url.path}. The API is at {', '.join(_HANDLERS)}."
        return ApiError(error.status_code, message).response()

    routes = [
        *(Route(path, endpoint, methods=["POST"]) for path in _HANDLERS),
        Route(access.HEALTH_PATH, json_response({"status": "ok"}), methods=["GET"]),
        Route("/v1/models", json_response({"object": "list", "data": [model]}), methods=["GET"]),
        Route("/v1/models/{id:path}", retrieve_model),
    ]
    return rules.protect(Starlette(routes=routes, exception_handlers={HTTPException: unknown_route}))


class _Endpoint:
    """The ASGI application behind the routes that generate text.

    The engine decides which choices share a pass and which wait. This only bounds how many there are in all.
    """

    def __init__(self, generator: Generator) -> None:
        self._generator = generator
        self._large_bodies = asyncio.Semaphore(limits.MAX_LARGE_BODIES)
        self._open_choices = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        handler_class = _HANDLERS[scope["path"]]
        try:
            with contextlib.ExitStack() as held:
                self._check_room(1)
                async with limits.reading_body(Request(scope, receive), self._large_bodies) as body:
                    held.enter_context(self._counting(1))  # only now, so that slow senders keep nobody out
                    handler = await _in_thread(lambda: handler_class(limits.parse_body(body), self._generator))
                    held.enter_context(self._counting(handler.fields.choice_count - 1))
                    await _in_thread(handler.prepare)
                await _until_disconnect(_send_answer(handler, scope, send), receive)
        except ApiError as error:
            await error.response()(scope, receive, send)
        except ClientDisconnect:
            pass

    def _check_room(self, choices: int) -> None:
        if self._open_choices + choices > limits.MAX_OPEN_CHOICES:
            fault = f"The server takes {limits.MAX_OPEN_CHOICES} choices at once, and has no room for this request's"
            raise ApiError(429, f"{fault}. Try again later.", code="queue_full")

    @contextlib.contextmanager
    def _counting(self, choices: int) -> Iterator[None]:
        self._check_room(choices)
        self._open_choices += choices
        try:
            yield
        finally:
            self._open_choices -= choices


async def _in_thread(work: Callable[[], _Value]) -> _Value:
    """Runs work off the event loop.

    An error loses its traceback, whose frames would keep the parsed request alive until a garbage collection.
    """

    def value_or_error() -> _Value | ApiError:
        try:
            return work()
        except Exception as error:
            return _api_error(error).without_traceback()

    outcome = await asyncio.to_thread(value_or_error)
    if isinstance(outcome, ApiError):
        raise outcome.without_traceback()  # a copy, since this frame refers to `outcome`
    return outcome


async def _until_disconnect(answer: Awaitable[None], receive: Receive) -> None:
    """Awaits `answer`, and cancels it if the client leaves. After the body, only that makes `receive` return."""
    tasks: list[asyncio.Future[Any]] = [asyncio.ensure_future(answer), asyncio.ensure_future(receive())]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


async def _send_answer(handler: Handler[Any], scope: Scope, send: Send) -> None:
    if handler.fields.stream:
        async with contextlib.aclosing(_event_stream(handler)) as events:
            headers = {"Cache-Control": "no-cache"}
            await StreamingResponse(events, 200, headers, "text/event-stream").stream_response(send)
        return
    try:
        response = json_response(await handler.answer())
    except Exception as error:
        response = _api_error(error).response()
    await response(scope, asyncio.Future, send)


async def _event_stream(handler: Handler[Any]) -> AsyncGenerator[bytes, None]:
    try:
        async with contextlib.aclosing(handler.events()) as events:
            async for event in events:
                yield _server_sent_event(event)
    except Exception as error:  # the status has gone out already
        yield _server_sent_event(handler.error_event(_api_error(error)))
    else:
        yield handler.END_OF_STREAM


def _server_sent_event(event: Json) -> bytes:
    """An event that has a "type", as those of the Responses API do, is named for it."""
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n".encode()


def _api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    # The message could quote the prompt, so the log gets only the error's type and traceback.
    name = type(error).__name__
    _LOGGER.error("A request failed.", exc_info=(type(error), Exception(name), error.__traceback__))
    return ApiError(500, f"The server failed with {name}. Its log says where.")
