"""The KV cache. Graphs only read it; the host writes the rows that it keeps."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from litert_executor.runtime.buffer import Buffer, stacked


class KvBuffers:
    """Every layer's keys [1, K, S, H] and values [1, K, H, S] in turn: one size of cache, or the slices of a pass."""

    def __init__(self, buffers: Sequence[Buffer]) -> None:
        self.buffers = buffers
        self.by_slot = [  # views shaped [S, K, H]
            buffer.array[0].transpose((2, 0, 1) if index % 2 else (1, 0, 2)) for index, buffer in enumerate(buffers)
        ]
        self._mirrored = [buffer for buffer in buffers if buffer.mirrored]
        keys, values = stacked(buffers[::2]), stacked(buffers[1::2])
        self._stacks = None  # two views shaped [S, layers, K, H]
        if keys is not None and values is not None:
            self._stacks = [keys[:, 0].transpose(2, 0, 1, 3), values[:, 0].transpose(3, 0, 1, 2)]

    def pairs_with(self, other: "KvBuffers") -> Iterable[tuple[NDArray[Any], NDArray[Any]]]:
        """Matching views by slot that cover both, as few as can be: a copy's cost is mostly numpy's own."""
        if self._stacks and other._stacks:
            return zip(self._stacks, other._stacks, strict=True)
        return zip(self.by_slot, other.by_slot, strict=True)

    def fetch(self) -> None:
        for buffer in self._mirrored:
            buffer.fetch()

    def publish(self) -> None:
        for buffer in self._mirrored:
            buffer.publish()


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
        slices.fetch()
        for target, source in cache.pairs_with(slices):
            target[begin:end] = source[picked]
        cache.publish()
        self.tokens.extend(tokens)  # last, so that an interrupt never leaves a token without its slices

    def copy_rows(self) -> list[NDArray[Any]]:
        return [part[: len(self.tokens)].copy(order="K") for part in self._by_size[self.slots].by_slot]

    def replace(self, tokens: Sequence[int], rows: Sequence[NDArray[Any]]) -> None:
        """`rows` are from `copy_rows`."""
        self.cuts += 1
        self.tokens = []
        self._fit(len(tokens))
        cache = self._by_size[self.slots]
        for target, source in zip(cache.by_slot, rows, strict=True):
            target[: len(tokens)] = source
        cache.publish()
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
        for target, source, buffer in zip(new.by_slot, old.by_slot, old.buffers, strict=True):
            target[: len(tokens)] = source[: len(tokens)]
            buffer.clear()
        new.publish()
        self.slots = slots
        self.tokens = tokens
