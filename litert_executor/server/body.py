"""Reads requests' bodies, in bounded time and memory."""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator
from typing import Any

from starlette.requests import Request

from litert_executor.server import limits
from litert_executor.server.errors import ApiError

_SECONDS = 60  # for a whole body
_PAUSE_SECONDS = 10  # between two of its parts
_SMALL_BYTES = 1 << 20  # a body that fills the default context is smaller, so it never waits for a slow client
_MOST_LARGE = 2  # bodies in memory at once. The others wait in their clients.


class BodyReader:
    def __init__(self) -> None:
        self._large_bodies = asyncio.Semaphore(_MOST_LARGE)

    @contextlib.asynccontextmanager
    async def reading(self, request: Request) -> AsyncIterator[bytearray]:
        """Gives the body, which lasts for the block."""
        _check_size(int(request.headers.get("content-length", 0)))
        body = bytearray()
        async with contextlib.AsyncExitStack() as held:
            held.callback(body.clear)
            try:
                async with asyncio.timeout(_SECONDS):
                    await self._read(request, body, held)
            except TimeoutError:
                raise ApiError(
                    408, f"The request paused for {_PAUSE_SECONDS} seconds, or took over {_SECONDS}. Send it again."
                ) from None
            yield body

    async def _read(self, request: Request, body: bytearray, held: contextlib.AsyncExitStack) -> None:
        parts = request.stream()
        while True:
            async with asyncio.timeout(_PAUSE_SECONDS):
                part = await anext(parts, None)
            if part is None:
                return
            _check_size(len(body) + len(part))
            if len(body) <= _SMALL_BYTES < len(body) + len(part):
                await held.enter_async_context(self._large_bodies)
            body += part


def parsed(body: bytearray) -> dict[str, Any]:
    """The request's fields, which are within their limits."""
    limits.check_body(body)
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"The request is not JSON: {getattr(error, 'msg', type(error).__name__)}.") from None
    if not isinstance(fields, dict):
        raise ApiError(400, "The request must be a JSON object.")
    limits.check_fields(fields)
    return fields


def _check_size(size: int) -> None:
    if size > limits.MOST_BODY_BYTES:
        raise ApiError(413, f"The request has over {limits.MOST_BODY_BYTES >> 20} MB. Shorten it.")
