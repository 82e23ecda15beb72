"""The KV cache. Graphs only read it; the host writes the rows that it keeps."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from litert_executor.runtime.buffer import Buffer, stacked

_BY_SLOT = {2: (1, 0, 2), 3: (2, 0, 1)}  # from the axis of the slots to the transposition that gives [S, K, H]


class KvBuffers:
    """Every layer's keys and values in turn: one size of cache, or the slices of a pass."""

    def __init__(self, buffers: Sequence[Buffer], slot_axes: Sequence[int]) -> None:
        self.buffers = buffers
        self._orders = [_BY_SLOT[axis] for axis in slot_axes]
        stacks = [stacked(buffers[kind::2]) if len(set(slot_axes[kind::2])) == 1 else None for kind in (0, 1)]
        self.stacks = [  # if there are two: the keys and the values, shaped [S, K, H, layers]
            np.moveaxis(stack[:, 0], 0, -1).transpose(*order, 3)
            for stack, order in zip(stacks, self._orders, strict=False)
            if stack is not None
        ]

    def part(self, index: int) -> NDArray[Any]:
        """Shaped [S, K, H], to read."""
        return self.buffers[index].fetch()[0].transpose(self._orders[index])

    def write(self, index: int, begin: int, rows: NDArray[Any]) -> None:
        with self.buffers[index].editing() as array:
            array[0].transpose(self._orders[index])[begin : begin + len(rows)] = rows

    def copy_from(self, other: "KvBuffers", picked: slice | NDArray[np.intp], begin: int, end: int) -> None:
        """In as few copies as can be: a copy's cost is mostly numpy's own."""
        if len(self.stacks) == len(other.stacks) == 2:
            for target, source in zip(self.stacks, other.stacks, strict=True):
                target[begin:end] = source[picked]
        else:
            for index in range(len(self.buffers)):
                self.write(index, begin, other.part(index)[picked])


class KvCache:
    """Holds `tokens` in the smallest of several sizes that they fit. The other sizes stay empty."""

    def __init__(self, by_size: Mapping[int, KvBuffers]) -> None:
        self.tokens: list[int] = []
        self.cuts = 0  # counts the times that `tokens` did anything but grow
        self.sizes = sorted(by_size)
        self.slots = self.sizes[0]
        self._by_size = by_size

    def append(self, tokens: Sequence[int], slices: KvBuffers, rows: Sequence[int]) -> None:
        """Writes the given rows, which rise from 0, of a pass's slices."""
        begin, end = len(self.tokens), len(self.tokens) + len(rows)
        self._fit(end)
        cache = self._by_size[self.slots]
        step = rows[1] if len(rows) > 1 else 1
        evenly_spaced = list(rows) == list(range(0, rows[-1] + 1, step))
        picked = slice(0, rows[-1] + 1, step) if evenly_spaced else np.array(rows)  # a slice is much faster
        cache.copy_from(slices, picked, begin, end)
        self.tokens.extend(tokens)  # last, so that an interrupt never leaves a token without its slices

    def copy_rows(self) -> list[NDArray[Any]]:
        cache = self._by_size[self.slots]
        return [cache.part(index)[: len(self.tokens)].copy(order="K") for index in range(len(cache.buffers))]

    def replace(self, tokens: Sequence[int], rows: Sequence[NDArray[Any]]) -> None:
        """`rows` are from `copy_rows`."""
        self.cuts += 1
        self.tokens = []
        self._fit(len(tokens))
        for index, part in enumerate(rows):
            self._by_size[self.slots].write(index, 0, part)
        self.tokens = list(tokens)

    def truncate(self, length: int) -> None:
        self.cuts += 1
        del self.tokens[length:]  # the mask hides the slots beyond
        self._fit(length)

    def close(self) -> None:
        self.cuts += 1
        self.tokens, self._by_size = [], {}

    def _fit(self, length: int) -> None:
        slots = next(size for size in self.sizes if size >= length)
        if slots == self.slots:
            return
        # Each part is freed as soon as it has moved. An interrupt meanwhile leaves the cache empty, not wrong.
        old, new = self._by_size[self.slots], self._by_size[slots]
        self.cuts += 1
        tokens, self.tokens = self.tokens, []
        for index, buffer in enumerate(old.buffers):
            new.write(index, 0, old.part(index)[: len(tokens)])
            buffer.clear()
        self.slots = slots
        self.tokens = tokens
