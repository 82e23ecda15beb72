"""The KV cache. Only the rows that the host keeps become part of it."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from litert_executor.backends.cpu.kernel import Kernels
from litert_executor.backends.litert.buffer import Buffer, stacked

_BY_SLOT = {
    1: (0, 1, 2),
    2: (1, 0, 2),
    3: (2, 0, 1),
}  # from the axis of the slots to the transposition that gives [S, K, H]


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
        """One layer's keys or values, [S, K, H], to read."""
        return self.buffers[index].fetch()[0].transpose(self._orders[index])

    def entry_shape(self, index: int) -> tuple[int, ...]:
        """The shape of one token's keys or values, [K, H]."""
        return tuple(self.buffers[index].shape[1 + axis] for axis in self._orders[index][1:])

    def read(self, index: int, begin: int, rows: NDArray[Any]) -> None:
        with self.buffers[index].reading() as array:
            rows[...] = array[0].transpose(self._orders[index])[begin : begin + len(rows)]

    def write(self, index: int, begin: int, rows: NDArray[Any]) -> None:
        with self.buffers[index].editing() as array:
            array[0].transpose(self._orders[index])[begin : begin + len(rows)] = rows

    def copy_from(self, other: "KvBuffers", picked: slice | NDArray[np.intp], begin: int, end: int) -> None:
        """Copies rows of `other` in as few copies as can be: a copy's cost is mostly numpy's own."""
        if len(self.stacks) == len(other.stacks) == 2:
            for target, source in zip(self.stacks, other.stacks, strict=True):
                target[begin:end] = source[picked]
        else:
            for index in range(len(self.buffers)):
                self.write(index, begin, other.part(index)[picked])


class KvCache:
    """The tokens that are cached. A subclass holds their keys and values."""

    def __init__(self, sizes: Iterable[int]) -> None:
        self.tokens: list[int] = []
        self.cuts = 0  # counts the times that `tokens` did anything but grow
        self.unchanged = 0  # as in `Executor`
        self.sizes = sorted(sizes)
        self.slots = self.sizes[0]  # the smallest size that the tokens fit

    def append(self, tokens: Sequence[int], slices: KvBuffers, rows: Sequence[int]) -> None:
        """Caches the given rows, which rise from 0, of the last pass."""
        self._fit(len(self.tokens) + len(rows))
        self._keep(slices, rows)
        self.tokens.extend(tokens)  # last, so that an interrupt never leaves a token without its keys and values

    def empty_entries(self) -> list[NDArray[Any]]:
        """Each layer's keys and then its values, all [0, kv_heads, head_size]."""
        raise NotImplementedError

    def read(self, begin: int, entries: Sequence[NDArray[Any]]) -> None:
        """Fills `entries` with those of the tokens from `begin` on."""
        raise NotImplementedError

    def replace(self, tokens: Sequence[int], keep: int, blocks: Iterable[Sequence[NDArray[Any]]]) -> None:
        """Keeps the first `keep` entries, and writes those of the other `tokens` from blocks as `read` fills them."""
        self._cut(keep)
        self._fit(len(tokens))
        for entries in blocks:
            self._write(keep, [part[: len(tokens) - keep] for part in entries])
            keep += len(entries[0])
        self.tokens = list(tokens)
        self.truncate(len(tokens))

    def truncate(self, length: int) -> None:
        self._cut(length)
        self._fit(length)

    def _cut(self, length: int) -> None:
        self.cuts += 1
        self.unchanged = min(self.unchanged, length)
        del self.tokens[length:]  # no pass sees the slots beyond

    def _fit(self, length: int) -> None:
        # Fused attention goes beyond the largest size, with that size's signatures.
        self.slots = next((size for size in self.sizes if size >= length), self.sizes[-1])

    def _keep(self, slices: KvBuffers, rows: Sequence[int]) -> None:
        raise NotImplementedError

    def _write(self, begin: int, entries: Sequence[NDArray[Any]]) -> None:
        raise NotImplementedError


class BufferCache(KvCache):
    """The cache of plain graphs, which only read it. Of its several sizes, all but the one in use stay empty."""

    def __init__(self, by_size: Mapping[int, KvBuffers]) -> None:
        super().__init__(by_size)
        self._by_size = by_size

    def empty_entries(self) -> list[NDArray[Any]]:
        cache = self._by_size[self.slots]
        return [np.empty((0, *cache.entry_shape(index)), buffer.dtype) for index, buffer in enumerate(cache.buffers)]

    def read(self, begin: int, entries: Sequence[NDArray[Any]]) -> None:
        for index, part in enumerate(entries):
            self._by_size[self.slots].read(index, begin, part)

    def _keep(self, slices: KvBuffers, rows: Sequence[int]) -> None:
        step = rows[1] if len(rows) > 1 else 1
        evenly_spaced = list(rows) == list(range(0, rows[-1] + 1, step))
        picked = slice(0, rows[-1] + 1, step) if evenly_spaced else np.array(rows)  # a slice is much faster
        self._by_size[self.slots].copy_from(slices, picked, len(self.tokens), len(self.tokens) + len(rows))

    def _write(self, begin: int, entries: Sequence[NDArray[Any]]) -> None:
        for index, part in enumerate(entries):
            self._by_size[self.slots].write(index, begin, part)

    def _fit(self, length: int) -> None:
        slots = next(size for size in self.sizes if size >= length)
        if slots == self.slots:
            return
        # Each part is freed as soon as it has moved. An interrupt meanwhile leaves the cache empty, not wrong.
        old, new = self._by_size[self.slots], self._by_size[slots]
        self.cuts += 1
        tokens, unchanged, self.unchanged, self.tokens = self.tokens, self.unchanged, 0, []
        for index, buffer in enumerate(old.buffers):
            new.write(index, 0, old.part(index)[: len(tokens)])
            buffer.clear()
        self.slots = slots
        self.tokens, self.unchanged = tokens, unchanged


class FusedCache(KvCache):
    """The cache of fused attention, which writes a pass's rows after the cached slots."""

    def __init__(self, sizes: Iterable[int], kernels: Kernels) -> None:
        super().__init__(sizes)
        self._kernels = kernels

    def empty_entries(self) -> list[NDArray[Any]]:
        return [np.empty((0, *cache), self._kernels.dtype) for cache in self._kernels.caches for _ in "kv"]

    def read(self, begin: int, entries: Sequence[NDArray[Any]]) -> None:
        self._kernels.copy(begin, entries, inward=False)

    def truncate(self, length: int) -> None:
        super().truncate(length)
        self._kernels.truncate(length)

    def _keep(self, slices: KvBuffers, rows: Sequence[int]) -> None:
        if rows[-1] >= len(rows):  # otherwise they are in place
            self._kernels.keep(len(self.tokens), rows)

    def _write(self, begin: int, entries: Sequence[NDArray[Any]]) -> None:
        self._kernels.copy(begin, entries, inward=True)
