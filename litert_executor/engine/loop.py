"""Decides which thread steps the engine.

A caller that has the model to itself steps it in its own thread. While several callers want it, a thread of the
engine's own does, so that one caller's KeyboardInterrupt never lands in another's request.
"""

import concurrent.futures
import contextlib
import os
import queue
import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

from litert_executor.engine.fair_lock import FairLock
from litert_executor.engine.request import Request
from litert_executor.errors import Error

Step = Callable[[Sequence[Request]], None]
_Result = TypeVar("_Result")

POLL_SECONDS = 0.01  # for a `cancel` event, which wakes nobody
_MAX_UNREAD = 16  # pieces by which a stream may run ahead of its reader, in passes that run for others


class Reader:
    """One caller, and the requests whose output it takes."""

    def __init__(self) -> None:
        self.requests: list[Request] = []
        self.thread: int | None = None  # None for an async task
        self.is_waiting = False

    @property
    def has_output(self) -> bool:
        return any(request.has_output for request in self.requests[:])

    @property
    def poll_seconds(self) -> float | None:
        return POLL_SECONDS if any(request.sequence.has_cancel_event for request in self.requests) else None

    def poll(self) -> bool:
        """Finishes its requests that were cancelled in the queue, and returns whether it has output."""
        for request in self.requests:
            request.withdraw_if_cancelled()
        return self.has_output

    def runnable(self) -> list[Request]:
        """A stream that was evicted does not pause again, or it would be prefilled anew for each piece."""
        unfinished = [one for one in self.requests[:] if not one.is_finished]
        return [one for one in unfinished if one.was_evicted or len(one.pieces) < _MAX_UNREAD]


class EngineLoop:
    def __init__(self) -> None:
        self.lock = FairLock()  # is held for one step at a time
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._readers: list[Reader] = []  # changed only by single calls, which are atomic
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "litert-executor")  # it ends when this is dropped
        self._serving: concurrent.futures.Future[None] | None = None
        self._process = os.getpid()

    def run(self, work: Callable[[], _Result]) -> _Result:
        """Runs short work between two steps."""

        def checked() -> _Result:
            self._check_process()
            return work()

        return self.lock.run(checked)

    def wait(self, reader: Reader, step: Step, keeps_stepping: Callable[[], bool]) -> None:
        """Blocks until the reader has output. While it steps the engine itself, `keeps_stepping` may ask for more."""
        thread = threading.get_ident()
        is_nested = self.lock.is_held_here  # an app's drafter or a signal handler is using the model

        def other_threads_have_work() -> bool:
            return not is_nested and any(one.thread != thread and one.runnable() for one in self._readers[:])

        def step_alone() -> None:
            while not reader.has_output or (self.lock.is_held_here and keeps_stepping()):
                self._check_process()
                step(reader.requests)
                if self.lock.waiting() or other_threads_have_work():
                    return

        wake: queue.SimpleQueue[None] = queue.SimpleQueue()
        reader.thread = thread
        try:
            self.begin_waiting(reader, lambda: wake.put(None))
            while not reader.poll():
                if other_threads_have_work():
                    self.start_thread(step)
                    with contextlib.suppress(queue.Empty):
                        wake.get(timeout=reader.poll_seconds)
                else:
                    self.lock.run(step_alone, gives_up=reader.poll if reader.poll_seconds else None)
        finally:
            reader.is_waiting = False

    def begin_waiting(self, reader: Reader, wake: Callable[[], object]) -> None:
        """`wake` is called, from any thread, when one of the reader's requests has output."""
        if self._process != os.getpid():  # a forked child has neither the thread nor the other readers
            self._start_afresh()
        for request in reader.requests:
            request.on_output = wake
        reader.is_waiting = True
        if reader not in self._readers:
            self._readers.append(reader)

    def remove(self, reader: Reader) -> None:
        """Ends the requests of a reader that has left."""
        for request in reader.requests:
            request.release()
        with contextlib.suppress(ValueError):  # it never waited
            self._readers.remove(reader)

    def start_thread(self, step: Step) -> None:
        """Has the engine's own thread step for as long as any reader waits."""
        if self._serving and not (self._serving.running() or self._serving.done()):
            return  # a step that has yet to begin will see this reader too
        try:
            self._serving = self._thread.submit(self._serve, step)
        except RuntimeError:  # Python is exiting, and runs no more threads. The readers must take turns at stepping.
            self.lock.run(lambda: self._step_for_all(step))
            for request in self._requests_to_step():
                request.wake_reader()

    def _serve(self, step: Step) -> None:
        """Runs one step and submits the next, so that Python's exit need not wait for the requests to end."""
        if self._requests_to_step():
            self.lock.run(lambda: self._step_for_all(step))
            self.start_thread(step)

    def _step_for_all(self, step: Step) -> None:
        requests = self._requests_to_step()
        try:
            self._check_process()
            step(requests)
        except BaseException as error:  # it has no caller to raise to
            for request in requests:
                request.fail(error)

    def _requests_to_step(self) -> list[Request]:
        """The requests of the waiting readers and, if there are any, the streams whose readers may soon be back."""
        readers = self._readers[:]
        waiting = [reader for reader in readers if reader.is_waiting and not reader.has_output and reader.runnable()]
        if not waiting:
            return []
        blocked_threads = {reader.thread for reader in waiting} - {None}
        wanted = [reader for reader in readers if reader in waiting or reader.thread not in blocked_threads]
        return [request for reader in wanted for request in reader.runnable()]

    def _check_process(self) -> None:
        if self.lock.was_held_at_fork:
            raise Error(
                "This process was forked while another thread was using the model, whose state is lost here. "
                "Load the model again in this process, or fork while it is idle."
            )
