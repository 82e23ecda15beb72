"""The caches of sliding layers, in graphs where those have slots for a window and not for the whole text.

A sequence's blocks hold these layers' keys and values for all its tokens, so it can still be forked, cut back and
saved. Before a pass, the slots get whatever they lack of its latest tokens.
"""

import weakref
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from litert_executor.backends.interface import CachedSequence
from litert_executor.backends.kv_cache import KvCache
from litert_executor.backends.litert.kv_buffers import KvBuffers, as_index


class _Span(NamedTuple):
    """Consecutive positions of a sequence that lie in the slots."""

    begin: int
    slots: NDArray[np.intp]  # of each position

    def within(self, begin: int, end: int) -> NDArray[np.intp]:
        """The slots of the positions from `begin` to `end`, up to the first one that this span lacks."""
        return self.slots[begin - self.begin : end - self.begin] if begin >= self.begin else self.slots[:0]


_NO_SPAN = _Span(0, np.zeros(0, np.intp))


class SlidingWindows:
    """Knows which positions lie in the sliding layers' slots, and copies others there."""

    def __init__(self, indices: Sequence[int], max_slots: int) -> None:
        self.indices = indices  # of the sliding layers' keys and values, among all layers'
        self.max_slots = max_slots  # at the largest cache size
        self._spans: weakref.WeakKeyDictionary[KvCache, _Span] = weakref.WeakKeyDictionary()

    def clear(self) -> None:
        self._spans.clear()

    def truncate(self, cache: KvCache, length: int) -> None:
        if cache in self._spans:
            begin, slots = self._spans[cache]
            self._spans[cache] = _Span(begin, slots[: max(length - begin, 0)])

    def assume_in_order(self, buffers: KvBuffers, sequence: CachedSequence) -> None:
        """Records that the caller has written the sequence's latest tokens, each to the slot `position % slots`."""
        size = buffers.slots(self.indices[0])
        begin = max(sequence.length - size, 0)
        self._spans[sequence.cache] = _Span(begin, np.arange(begin, sequence.length) % size)

    def load(
        self, buffers: KvBuffers, sequences: Sequence[CachedSequence], window: int, *, is_alone: bool
    ) -> list[NDArray[np.intp]]:
        """Returns the slots of each sequence's last `window` tokens.

        A sequence that `is_alone` takes the slots in a ring, so that its rounding does not depend on what ran before.
        """
        size = buffers.slots(self.indices[0])
        wanted = {cache: range(max(length - window, 0), length) for cache, length in sequences}
        kept = {cache: self._spans.pop(cache, _NO_SPAN).within(span.start, span.stop) for cache, span in wanted.items()}
        if is_alone:
            self.clear()
            ((cache, positions),) = wanted.items()
            placed = {cache: np.arange(positions.start, positions.stop) % size}
            if not np.array_equal(kept[cache], placed[cache][: len(kept[cache])]):
                kept[cache] = _NO_SPAN.slots
        else:
            placed = self._in_free_slots(size, wanted, kept)

        for cache, positions in wanted.items():
            present = len(kept[cache])
            self._copy_from_blocks(buffers, cache, positions[present:], placed[cache][present:])
            self._spans[cache] = _Span(positions.start, placed[cache])
        return list(placed.values())

    def _in_free_slots(
        self, size: int, wanted: dict[KvCache, range], kept: dict[KvCache, NDArray[np.intp]]
    ) -> dict[KvCache, NDArray[np.intp]]:
        """Adds free slots to those that each sequence keeps. Other sequences lose theirs if there are too few."""
        missing = [len(wanted[cache]) - len(slots) for cache, slots in kept.items()]
        others = [span.slots for span in self._spans.values()]
        if sum(map(len, [*wanted.values(), *others])) > size:
            self.clear()
            others = []
        free = np.setdiff1d(np.arange(size), np.concatenate([*kept.values(), *others]))
        assert len(free) >= sum(missing), "the scheduler admits only sequences whose windows fit together"
        shares = np.split(free, np.cumsum(missing))
        return {
            cache: np.concatenate([slots, share])
            for (cache, slots), share in zip(kept.items(), shares[:-1], strict=True)
        }

    def _copy_from_blocks(self, buffers: KvBuffers, cache: KvCache, positions: range, slots: NDArray[np.intp]) -> None:
        runs = []
        for position, tensors in cache.runs(positions.start, positions.stop):
            first = position - positions.start
            runs.append((as_index(slots[first : first + len(tensors[0])]), tensors))
        for index in self.indices if runs else ():
            buffers.write_runs(index, [(targets, tensors[index]) for targets, tensors in runs])
