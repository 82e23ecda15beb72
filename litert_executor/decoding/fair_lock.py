"""A reentrant lock that serves threads in the order in which they came, and that a waiter may give up on."""

import collections
import contextlib
import threading
from collections.abc import Callable, Iterator

_POLL_SECONDS = 0.01


class FairLock:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._queue: collections.deque[int] = collections.deque()  # of threads; the first holds the lock

    @property
    def is_wanted(self) -> bool:
        """By a thread other than its holder."""
        return len(self._queue) > 1

    @contextlib.contextmanager
    def held(self, gives_up: Callable[[], bool] | None = None) -> Iterator[None]:
        """If `gives_up` comes true meanwhile, the block runs without the lock. It must then stay true."""
        thread = threading.get_ident()
        with self._changed:
            is_inside = thread in self._queue
        if is_inside:
            yield
            return
        try:
            with self._changed:
                self._queue.append(thread)
                while self._queue[0] != thread and not (gives_up and gives_up()):
                    self._changed.wait(_POLL_SECONDS if gives_up else None)
            yield
        finally:
            with self._changed:
                if thread in self._queue:
                    self._queue.remove(thread)
                self._changed.notify_all()
