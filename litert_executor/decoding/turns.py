"""Lets the calls and conversations of one model take turns on its one cache."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence

from litert_executor.decoding.fair_lock import FairLock
from litert_executor.decoding.results import Piece
from litert_executor.executor.executor import Executor
from litert_executor.executor.snapshot import Snapshot, shared_length

_RUN_AHEAD = 16  # pieces that a stream makes in one turn while others wait, since a change of turn copies the cache


class Lane:
    """Whoever wants its cached rows kept: a conversation, or an unfinished stream."""

    snapshot: Snapshot | None = None  # while another has the cache


class Turns:
    """A lane that loses the cache keeps a copy of its rows, which is faster than a new prefill."""

    def __init__(self, executor: Executor) -> None:
        self._executor, self._lock = executor, FairLock()
        self._lanes: weakref.WeakSet[Lane] = weakref.WeakSet()
        self._owner: weakref.ref[Lane] | None = None  # whose rows are in the cache

    def take(
        self,
        pieces: Iterator[Piece],
        prompt: Sequence[int],
        kept: Lane | None,
        is_cancelled: Callable[[], bool],
        *,
        whole: bool,
    ) -> Iterator[Piece]:
        """`whole` makes all the pieces in one turn. Once cancelled, `pieces` must not touch the executor."""
        lane, batch = kept or Lane(), list[Piece]()
        while not (batch and batch[-1].result):
            with self._lock.held(is_cancelled):
                self._executor.check_open()
                if is_cancelled():
                    batch = [next(pieces)]
                else:
                    self._hand_to(lane, None if batch else prompt)
                    batch = [next(pieces)]
                    while not batch[-1].result and (whole or (self._lock.is_wanted and len(batch) < _RUN_AHEAD)):
                        batch.append(next(pieces))
                    lane.snapshot = None  # a drafter may have made a call of its own
                    self._owner = weakref.ref(lane) if kept or not batch[-1].result else None
            yield from batch

    @contextlib.contextmanager
    def one(self, prompt: Sequence[int], kept: Lane | None) -> Iterator[None]:
        """A turn for a block that uses the executor itself."""
        with self._lock.held():
            self._executor.check_open()
            self._hand_to(kept or Lane(), prompt)
            yield

    def lane(self, snapshot: Snapshot | None = None) -> Lane:
        lane = Lane()
        if snapshot:
            with self._lock.held():
                lane.snapshot = snapshot
                self._lanes.add(lane)
        return lane

    def snapshot(self, lane: Lane) -> Snapshot | None:
        with self._lock.held():
            self._executor.check_open()
            return self._executor.save() if self._owner and self._owner() is lane else lane.snapshot

    def close(self, close_executor: Callable[[], object]) -> None:
        with self._lock.held():
            for lane in self._lanes:
                lane.snapshot = None
            close_executor()

    def _hand_to(self, lane: Lane, prompt: Sequence[int] | None) -> None:
        """A new call takes the rows of whichever lane has most of its `prompt`. One that goes on takes its own."""
        owner, rows = self._owner() if self._owner else None, lane.snapshot
        if owner is not None and owner is not lane:
            owner.snapshot = self._executor.save()
            self._lanes.add(owner)
        self._owner = None
        if prompt is not None:
            rows, most = None, shared_length(self._executor.tokens, prompt)
            for other in self._lanes:
                if other.snapshot and (length := shared_length(other.snapshot.tokens, prompt)) > most:
                    rows, most = other.snapshot.cut(length), length
        if rows:
            self._executor.restore(rows)
        lane.snapshot, self._owner = None, weakref.ref(lane)
