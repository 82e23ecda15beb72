"""Decides which request runs, and for how long."""

import concurrent.futures
import contextvars
import functools
import os
import time
from collections.abc import Callable
from typing import TypeVar

from litert_executor.engine.fair_lock import FairLock
from litert_executor.engine.prefix_cache import PrefixCache
from litert_executor.engine.request import Request
from litert_executor.errors import Error

_Result = TypeVar("_Result")
_SWAPS_A_TURN = 24  # a contested turn lasts as long as this many swaps of the cache, so that they cost about 4%
_LONGEST_TURN = 1.0  # seconds


class Scheduler:
    """Round robin, in order of arrival.

    A request's passes run in the thread that reads it, so that an app's drafter and an interrupt stay with their
    caller. Async requests share one thread of the scheduler's own.
    """

    def __init__(self, cache: PrefixCache) -> None:
        self._cache, self._lock = cache, FairLock()
        self._submitted: set[concurrent.futures.Future[None]] = set()  # turns for our own thread
        self._process = os.getpid()
        self._thread = _one_thread()

    def take_turn(self, request: Request, step: Callable[[Request], None]) -> None:
        """Waits for the request's turn, and steps it until that is over. A cancelled request stops waiting."""

        def turn() -> None:
            began, given = time.perf_counter(), request.pieces_given
            request.meter.restart()
            while request.goes_on():
                self._check_process()
                step(request)
                if request.goes_on() and self._is_over(
                    request, time.perf_counter() - began, request.pieces_given > given
                ):
                    return

        gives_up = request.sequence.is_cancelled if request.sequence.has_cancel_event else None
        self._lock.run(turn, gives_up=gives_up, is_urgent=request.is_streamed)

    def submit(self, turn: Callable[[], None]) -> concurrent.futures.Future[None]:
        """Runs a turn in the scheduler's own thread, so that none of the app's threads waits for it."""
        if self._process != os.getpid():  # a forked child has only the record of the thread
            self._process, self._submitted, self._thread = os.getpid(), set(), _one_thread()
        try:
            future = self._thread.submit(functools.partial(contextvars.copy_context().run, turn))
        except RuntimeError:  # Python is exiting, and runs no more threads
            turn()
            (future := concurrent.futures.Future[None]()).set_result(None)
        self._submitted.add(future)
        future.add_done_callback(self._submitted.discard)
        return future

    def run(self, work: Callable[[], _Result]) -> _Result:
        """Gives short work a turn."""

        def turn() -> _Result:
            self._check_process()
            return work()

        return self._lock.run(turn)

    def close(self, free: Callable[[], None]) -> None:
        self._lock.run(free)

    def _is_over(self, request: Request, seconds: float, has_given: bool) -> bool:
        """A stream's turn ends with each piece, unless others wait: it then runs ahead, as a swap has its cost.

        So does one that has been evicted and would be again.
        """
        waiting = self._lock.waiting()
        if self._process == os.getpid():
            waiting += [True for future in list(self._submitted) if not future.running()]
        if not waiting:
            return has_given and not (request.has_lost_entries and not self._cache.can_swap_out())
        if seconds < min(_SWAPS_A_TURN * self._cache.swap_seconds, _LONGEST_TURN):
            return False
        # Calls that nobody watches are done soonest one after another, so among them only a prefill gives way.
        gives_way = request.is_streamed or request.is_prefilling or any(waiting)
        return gives_way and self._cache.can_swap_out()

    def _check_process(self) -> None:
        if self._lock.was_held_at_fork:
            raise Error(
                "This process was forked while another thread was using the model, whose state is lost here. "
                "Load the model again in this process, or fork while it is idle."
            )


def _one_thread() -> concurrent.futures.ThreadPoolExecutor:
    """The thread starts with the first turn, and ends when this is dropped."""
    return concurrent.futures.ThreadPoolExecutor(1, "litert-executor")
