"""Decides what the executor's KV cache holds, and which entries are kept beside it."""

import itertools
import time
import weakref
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from litert_executor.engine import snapshot as snapshots
from litert_executor.engine.request import Request
from litert_executor.engine.session import Session
from litert_executor.engine.snapshot import Block, Snapshot, shared_length, token_bytes
from litert_executor.executor.executor import Executor

DEFAULT_MEGABYTES = 512


class PrefixCache:
    """Shares one KV cache among sessions. Use it only in a turn.

    A session that is swapped out keeps a snapshot of its entries, which is faster than a new prefill. Snapshots stay
    within `limit` bytes: the least recently used go first, and those of unfinished requests last.

    Tokens beyond a session's `reuse_limit` are neither compared nor restored, so its timing does not depend on them.
    """

    def __init__(self, executor: Executor, limit: int) -> None:
        self._executor, self.limit = executor, limit
        self._like = executor.empty_entries()
        self._token_bytes = token_bytes(self._like)
        self._sessions: weakref.WeakSet[Session] = weakref.WeakSet()  # that may have a snapshot
        self._owner: Callable[[], Session | None] = _nobody  # whose entries the executor holds
        self._active: tuple[weakref.ref[Request], object] | None = None  # with the revision that its last pass left
        self._copies: list[weakref.ref[Block]] = []  # of the executor's first entries, as far as those are unchanged
        self._clock = itertools.count(1)
        self.swap_seconds = 0.0  # a moving average

    def activate(self, request: Request) -> int:
        """Leaves the executor with as many of the request's tokens as can be had. Returns how many are missing."""
        self._executor.check_open()
        if not (self._active and self._active[0]() is request and self._active[1] == self._executor.revision):
            self._swap_in(request)
        return self.missing(request)

    def missing(self, request: Request) -> int:
        return request.needed - self._executor.length

    def prefill_chunk(self, request: Request) -> tuple[int, NDArray[np.float32] | None]:
        """Caches the active request's next chunk. Returns its length, and its logits if it was the last."""
        chunk = self._executor.prefill_chunk(request.sequence.tokens[self._executor.length : request.needed])
        self._mark(request)
        return chunk

    def commit(self, request: Request, path: Sequence[int]) -> None:
        self._executor.commit(path)
        self._mark(request)

    def can_swap_out(self) -> bool:
        """Whether the executor's entries can be kept without evicting those of another unfinished request."""
        busy = [session for session in self._sessions if session.is_busy and session is not self._owner()]
        return self._size_with(busy, self._executor.length) <= self.limit

    def snapshot(self, session: Session) -> Snapshot | None:
        """All that a session has cached, for a fork or a file."""
        return self._capture(self._executor.length) if self._owner() is session else session.snapshot

    def adopt(self, snapshot: Snapshot) -> Session:
        """A new session with these entries, as far as the limit lets."""
        if _size(snapshot.blocks) > self.limit:
            snapshot = snapshot.cut(self.limit // self._token_bytes // snapshots.BLOCK_TOKENS * snapshots.BLOCK_TOKENS)
        self._keep(session := Session(), snapshot)
        self._evict(0)
        return session

    @property
    def size(self) -> int:
        """The bytes of all snapshots."""
        return self._size_with(self._sessions, 0)

    def clear(self) -> None:
        for session in self._sessions:
            session.snapshot = None

    def _mark(self, request: Request) -> None:
        request.cached, self._active = self._executor.length, (weakref.ref(request), self._executor.revision)

    def _swap_in(self, request: Request) -> None:
        executor, session, start = self._executor, request.session, time.perf_counter()
        owner, self._active = self._owner(), None
        tokens = request.sequence.tokens[: request.needed]
        held = shared_length(executor.tokens, tokens[: session.reuse_limit(owner)])
        found = self._best_snapshot(request, tokens, held)  # first, since the swap may evict it
        session.is_busy = True
        if is_swap := bool(owner and owner is not session and owner.is_open):
            assert owner
            self._swap_out(owner, incoming=session)
        if found or owner is not session:
            self._owner = _nobody
        if found:
            self._restore(found)
            held = len(found.tokens)
        if is_swap:
            self.swap_seconds += (time.perf_counter() - start - self.swap_seconds) * (0.25 if self.swap_seconds else 1)

        executor.truncate(self._reusable(request, tokens, held))
        # Only now is all that the executor holds its own. Its snapshot stays, so that the next copies only what is new.
        self._owner = weakref.ref(session)
        if request.cached is None:
            request.meter.reused_tokens = executor.length
        self._mark(request)
        request.meter.restart()

    def _best_snapshot(self, request: Request, tokens: list[int], held: int) -> Snapshot | None:
        """A resumed request's own. Otherwise the one with most of its tokens, if that is over the executor's `held`."""
        own = request.session.snapshot
        if own and len(own.tokens) == request.cached and own.tokens == tokens[: request.cached]:
            return own
        best, most = None, held
        for session in self._sessions:
            snapshot = session.snapshot
            allowed = tokens[: request.session.reuse_limit(session)]
            length = shared_length(snapshot.tokens, allowed) if snapshot else 0
            if length > most:
                best, most = snapshot, length
        return best.cut(most) if best else None

    def _reusable(self, request: Request, tokens: list[int], length: int) -> int:
        """How many of `length` cached tokens the request can keep. A draw needs the pass that gave the last one."""
        executor = self._executor
        if length == request.cached == executor.length and (length < len(tokens) or executor.can_draft):
            return length  # it is where it was
        length = min(length, len(tokens) - 1)
        if request.is_repeatable and not executor.arithmetic:
            # Passes of different shapes round differently. A fresh prefill would run these in the very same passes.
            return min(executor.in_whole_chunks, length - length % executor.prefill_lengths[-1])
        return length

    def _swap_out(self, session: Session, incoming: Session) -> None:
        """Keeps as many of the executor's entries as there is room for."""
        others = [other for other in self._sessions if other.is_busy and other is not incoming]
        room = self.limit - (0 if session.is_busy else self._size_with(others, 0))
        length = min(self._executor.length, room // self._token_bytes)
        shared, session.snapshot = self._unchanged_blocks(length), None  # held here, so that they outlive the eviction
        self._evict(length, first=incoming)
        self._keep(session, self._capture(length))
        del shared

    def _keep(self, session: Session, snapshot: Snapshot) -> None:
        self._sessions.add(session)
        session.snapshot, session.last_used = snapshot if snapshot.tokens else None, next(self._clock)

    def _evict(self, length: int, first: Session | None = None) -> None:
        """Makes room for a snapshot of the executor's first `length` entries."""
        kept = [session for session in self._sessions if session.snapshot]
        kept.sort(key=lambda session: (session is not first, session.is_busy, session.last_used), reverse=True)
        while kept and self._size_with(kept, length) > self.limit:
            kept.pop().snapshot = None

    def _size_with(self, sessions: Iterable[Session], length: int) -> int:
        """The bytes of these sessions' snapshots, with one of the executor's first `length` entries."""
        shared = self._unchanged_blocks(length)
        blocks = [block for session in sessions if (snapshot := session.snapshot) for block in snapshot.blocks]
        return _size({*shared, *blocks}) + (length - sum(block.length for block in shared)) * self._token_bytes

    def _unchanged_blocks(self, length: int) -> list[Block]:
        """The blocks that a snapshot of the first `length` entries need not copy again."""
        blocks: list[Block] = []
        for begin, copy in zip(range(0, length, snapshots.BLOCK_TOKENS), self._copies, strict=False):
            block, end = copy(), min(begin + snapshots.BLOCK_TOKENS, length)
            if block is None or begin + block.length != end or end > self._executor.unchanged:
                break
            blocks.append(block)
        return blocks

    def _capture(self, length: int) -> Snapshot:
        executor, blocks = self._executor, self._unchanged_blocks(length)
        for begin in range(len(blocks) * snapshots.BLOCK_TOKENS, length, snapshots.BLOCK_TOKENS):
            blocks.append(block := Block(self._like, min(snapshots.BLOCK_TOKENS, length - begin)))
            executor.read_entries(begin, block.entries)
        self._note_copies(blocks, length)
        hidden_state = executor.hidden_state if length == executor.length else None
        return Snapshot(executor.tokens[:length], blocks, executor.in_whole_chunks, hidden_state)

    def _restore(self, snapshot: Snapshot) -> None:
        """Writes only the blocks that the executor does not hold already."""
        held, length = self._unchanged_blocks(self._executor.length), len(snapshot.tokens)
        same = sum(
            1 for _ in itertools.takewhile(lambda pair: pair[0] is pair[1], zip(held, snapshot.blocks, strict=False))
        )
        keep, rest = min(same * snapshots.BLOCK_TOKENS, length), [block.entries for block in snapshot.blocks[same:]]
        self._executor.restore(snapshot.tokens, keep, rest, snapshot.in_whole_chunks, snapshot.hidden_state)
        self._note_copies(snapshot.blocks, length)

    def _note_copies(self, blocks: Sequence[Block], length: int) -> None:
        self._copies = []  # in this order, so that an interrupt never leaves a stale block trusted
        self._executor.unchanged = length
        self._copies = [weakref.ref(block) for block in blocks]


def _nobody() -> None:
    return None


def _size(blocks: Iterable[Block]) -> int:
    return sum(block.size for block in blocks)
