"""The KV cache. Graphs only read it; the host writes the rows that it keeps."""

from collections.abc import Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

from litert_executor.runtime.buffer import Buffer


class KvCache:
    """Holds `tokens` in the smallest of several sizes that they fit. The other sizes stay empty."""

    def __init__(self, buffers: Mapping[int, Sequence[Buffer]]) -> None:
        """`buffers` lists, for each size, every layer's keys and then its values."""
        self.tokens: list[int] = []
        self.sizes = sorted(buffers)
        self.slots = self.sizes[0]
        self._buffers = buffers
        self._views = {size: _by_slot([buffer.array for buffer in parts]) for size, parts in buffers.items()}

    def append(self, tokens: Sequence[int], slices: Sequence[Buffer], rows: Sequence[int]) -> None:
        """Writes the given rows, in rising order, of a pass's slices."""
        begin = len(self.tokens)
        self._fit(begin + len(rows))
        end = begin + len(rows)
        picked = slice(len(rows)) if rows[-1] == len(rows) - 1 else list(rows)
        for cache, new in zip(self._views[self.slots], _by_slot([part.fetch() for part in slices]), strict=True):
            cache[begin:end] = new[picked]
        self._publish()
        self.tokens.extend(tokens)  # last, so that an interrupt never leaves a token without its slices

    def truncate(self, length: int) -> None:
        del self.tokens[length:]  # the mask hides the slots beyond
        self._fit(length)

    def _fit(self, length: int) -> None:
        old, new = self.slots, next(size for size in self.sizes if size >= length)
        if new == old:
            return
        # Each part is freed as soon as it has moved. An interrupt meanwhile leaves the cache empty, not wrong.
        tokens, self.tokens = self.tokens, []
        for source, target, buffer in zip(self._views[old], self._views[new], self._buffers[old], strict=True):
            target[: len(tokens)] = source[: len(tokens)]
            buffer.clear()
        self.slots = new
        self._publish()
        self.tokens = tokens

    def _publish(self) -> None:
        for buffer in self._buffers[self.slots]:
            buffer.publish()


def _by_slot(parts: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
    """Views shaped [slots, 1, kv_heads, head_size], of keys [1, K, S, H] and values [1, K, H, S] in turn."""
    return [part.transpose(3, 0, 1, 2) if index % 2 else part.transpose(2, 0, 1, 3) for index, part in enumerate(parts)]
