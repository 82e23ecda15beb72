"""Lets the streams of one model take turns on its one cache."""

import threading
import weakref
from collections.abc import Iterator

from litert_executor.decoding.results import Piece
from litert_executor.executor.executor import Executor, Snapshot


class _Stream:
    snapshot: Snapshot | None = None  # while another has the cache


class Turns:
    """A stream that loses its turn keeps a copy of its cached rows. A new prefill is slow, and rounds otherwise."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._unfinished: weakref.ref[_Stream] | None = None  # the stream whose rows are in the cache

    def take(self, executor: Executor, pieces: Iterator[Piece]) -> Iterator[Piece]:
        stream = _Stream()
        while True:
            with self.lock:
                executor.check_open()
                other, self._unfinished = self._unfinished() if self._unfinished else None, None
                if other is not None and other is not stream:
                    other.snapshot = executor.save()
                if stream.snapshot is not None:
                    executor.restore(stream.snapshot)
                    stream.snapshot = None
                piece = next(pieces)
                self._unfinished = None if piece.result else weakref.ref(stream)
            yield piece
            if piece.result:
                return
