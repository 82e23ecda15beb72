"""The three ways to read a request: whole, as a stream, and as an async stream."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncGenerator, Generator

from litert_executor.engine.engine import Engine
from litert_executor.engine.request import Request
from litert_executor.engine.results import Piece, Result

_POLL_SECONDS = 0.01  # for a `cancel` event, which cannot wake an event loop


def result(engine: Engine, request: Request) -> Result:
    (piece,) = pieces(engine, request, streams=False)
    assert piece.result is not None
    return piece.result


def pieces(engine: Engine, request: Request, *, streams: bool = True) -> Generator[Piece, None, None]:
    """Unless it `streams`, all the text comes as one piece."""
    request.is_streamed = streams
    try:
        while request.pieces or not request.is_finished:
            if request.pieces:
                yield request.pieces.popleft()
            else:
                engine.take_turn(request)
    finally:
        request.abandon()


async def async_pieces(engine: Engine, request: Request, *, streams: bool = True) -> AsyncGenerator[Piece, None]:
    """The turns run in the scheduler's thread. Cancelling the task ends them within one pass."""
    loop, changed = asyncio.get_running_loop(), asyncio.Event()

    def wake(*_: object) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(changed.set)

    request.is_streamed, request.on_piece, turn = streams, wake, None
    poll = _POLL_SECONDS if request.sequence.has_cancel_event else None
    try:
        while True:
            changed.clear()
            is_idle = turn is None or turn.done()  # before the look at the pieces, so that none comes in between
            if request.pieces:
                yield (piece := request.pieces.popleft())
                if piece.result:
                    return
            elif is_idle:
                if turn:
                    turn.result()  # raises what the turn raised
                turn = engine.scheduler.submit(functools.partial(engine.take_turn, request))
                turn.add_done_callback(wake)
            elif turn and request.sequence.is_cancelled() and turn.cancel():  # it had not begun
                request.goes_on()
            else:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(poll):
                        await changed.wait()
    finally:
        request.abandon()
        if turn:
            turn.cancel()
