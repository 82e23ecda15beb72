"""The ways to read requests: whole, as a stream, as an async stream, and many at once."""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncGenerator, Generator, Iterable

from litert_executor.engine.engine import Engine
from litert_executor.engine.loop import Reader
from litert_executor.engine.request import Request
from litert_executor.engine.results import Piece, Result

_MAX_AHEAD = 256  # requests that `results` takes beyond the oldest unfinished one, since their results must wait


def result(engine: Engine, request: Request) -> Result:
    (piece,) = pieces(engine, request, streams=False)
    assert piece.result is not None
    return piece.result


def pieces(engine: Engine, request: Request, *, streams: bool = True) -> Generator[Piece, None, None]:
    """Unless it `streams`, all the text comes as one piece."""

    def would_be_evicted_again() -> bool:
        """Such a stream runs to its end, or it would be prefilled anew for each piece."""
        return request.was_evicted and not request.is_finished and not engine.cache.can_keep_unfinished()

    request.is_streamed = streams
    reader = Reader()
    try:
        _add(engine, reader, request)
        while True:
            if not request.has_output:
                engine.loop.wait(reader, engine.step, would_be_evicted_again)
            piece = _take(request)
            yield piece
            if piece.result:
                return
    finally:
        engine.loop.remove(reader)


async def async_pieces(engine: Engine, request: Request, *, streams: bool = True) -> AsyncGenerator[Piece, None]:
    """The passes run in the engine's thread. Cancelling the task ends them within one pass."""
    event_loop = asyncio.get_running_loop()
    has_news = asyncio.Event()

    def wake() -> None:
        with contextlib.suppress(RuntimeError):  # the event loop has closed
            event_loop.call_soon_threadsafe(has_news.set)

    request.is_streamed = streams
    reader = Reader()
    try:
        _add(engine, reader, request)
        while True:
            engine.loop.begin_waiting(reader, wake)
            while not reader.poll():
                engine.loop.start_thread(engine.step)
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(reader.poll_seconds):
                        await has_news.wait()
                has_news.clear()
            reader.is_waiting = False
            piece = _take(request)
            yield piece
            if piece.result:
                return
    finally:
        engine.loop.remove(reader)


def results(engine: Engine, requests: Iterable[Request]) -> Generator[Result, None, None]:
    """Runs many requests at once, and yields their results in order. It takes a request when there is room for it."""
    upcoming = enumerate(requests)
    window = 2 * engine.scheduler.max_running  # those that wait for a prefix leave their rows to later ones
    index_of: dict[Request, int] = {}
    ended: dict[int, Request] = {}
    reader = Reader()
    try:
        for wanted in itertools.count():
            while wanted not in ended:
                room = min(window - len(reader.requests), _MAX_AHEAD - len(reader.requests) - len(ended))
                for index, request in itertools.islice(upcoming, room):
                    request.is_interactive = False
                    index_of[request] = index
                    _add(engine, reader, request)
                if not reader.requests:
                    return
                engine.loop.wait(reader, engine.step, keeps_stepping=lambda: False)
                for request in [one for one in reader.requests if one.has_output]:
                    ended[index_of.pop(request)] = request
                    reader.requests.remove(request)
            piece = _take(ended.pop(wanted))
            assert piece.result
            yield piece.result
    finally:
        engine.loop.remove(reader)


def _add(engine: Engine, reader: Reader, request: Request) -> None:
    engine.scheduler.enqueue(request)
    reader.requests.append(request)


def _take(request: Request) -> Piece:
    """The next piece, or else the error that came after the last."""
    if request.pieces:
        return request.pieces.popleft()
    assert request.error
    try:
        raise request.error
    finally:
        request.error = None  # its traceback refers to the request, and that cycle would keep the model alive
