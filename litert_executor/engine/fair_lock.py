"""A reentrant lock that serves threads in order of arrival, and that survives an interrupt or a fork."""

import contextlib
import os
import queue
import threading
from collections.abc import Callable
from typing import TypeVar

_Result = TypeVar("_Result")
_POLL_SECONDS = 0.01


class _Ticket:
    def __init__(self) -> None:
        self.process = os.getpid()
        self.thread = threading.get_ident()
        self.wake: queue.SimpleQueue[None] = queue.SimpleQueue()


class FairLock:
    """A lock that runs a function while it is held.

    It takes a function, since a KeyboardInterrupt can land between a `with` block and an `__exit__` in Python.

    Its state is one list, and each change to that is one atomic call.
    """

    def __init__(self) -> None:
        self._tickets: list[_Ticket] = []  # the first holds the lock
        self.was_held_at_fork = False

    @property
    def is_held_here(self) -> bool:
        """Whether the calling thread holds it."""
        return any(ticket.thread == threading.get_ident() for ticket in self._tickets[:1])

    @property
    def is_held_elsewhere(self) -> bool:
        return any(ticket.thread != threading.get_ident() for ticket in self._tickets[:1])

    def waiting(self) -> int:
        """How many threads wait for it."""
        return len(self._tickets[1:])

    def run(self, work: Callable[[], _Result], *, gives_up: Callable[[], bool] | None = None) -> _Result:
        """Runs the work when its turn has come.

        If `gives_up` comes true meanwhile, the work runs without the lock. It must then stay true.
        """
        ticket = _Ticket()
        for other in self._tickets[:]:
            if other.process != ticket.process:
                self.was_held_at_fork = True
                self._leave(other)
            elif other.thread == ticket.thread:  # it holds the lock, or a signal handler has come while it waits
                try:
                    self._wait(other, gives_up)
                    return work()
                finally:
                    other.wake.put(None)
        try:
            try:
                self._tickets.append(ticket)
                self._wait(ticket, gives_up)
                return work()
            finally:
                self._leave(ticket)
        finally:
            self._leave(ticket)  # an interrupt can cut one of the two short, but not both

    def _wait(self, ticket: _Ticket, gives_up: Callable[[], bool] | None) -> None:
        while self._tickets[0] is not ticket and not (gives_up and gives_up()):
            with contextlib.suppress(queue.Empty):
                ticket.wake.get(timeout=_POLL_SECONDS if gives_up else None)

    def _leave(self, ticket: _Ticket) -> None:
        if ticket in self._tickets:
            with contextlib.suppress(ValueError):  # after a fork, another thread may be clearing it away too
                self._tickets.remove(ticket)
        for first in self._tickets[:1]:
            first.wake.put(None)
