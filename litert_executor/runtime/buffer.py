"""A signature's tensor, which the host reads and writes as a numpy array."""

import ctypes
import functools
import logging
import math
import mmap
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from litert_executor.runtime import host_memory

_LOGGER = logging.getLogger(__name__)


class Buffer:
    """Change `array` and then `publish`; `fetch` what a run wrote. Here the array is all there is."""

    mirrored = False  # whether those two calls do anything

    def __init__(self, array: NDArray[Any]) -> None:
        self.array = array

    def write(self, values: Any) -> None:
        self.array[...] = values
        self.publish()

    def publish(self) -> None:
        return

    def fetch(self) -> NDArray[Any]:
        return self.array

    def clear(self) -> None:
        self.write(0)


class MappedBuffer(Buffer):
    """`array` is the LiteRT buffer's own memory."""

    def __init__(self, handle: Any, address: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        memory: Any = (ctypes.c_byte * (math.prod(shape) * dtype.itemsize)).from_address(address)
        memory.owner = handle  # so that no view outlives its memory
        super().__init__(np.frombuffer(memory, dtype).reshape(shape))
        self._address = address

    def clear(self) -> None:
        """Where it can, it also frees the pages until they are written again."""
        content = self.array.reshape(-1).view(np.uint8)
        head = -self._address % mmap.PAGESIZE
        pages = max(content.size - head, 0) // mmap.PAGESIZE * mmap.PAGESIZE
        if pages and host_memory.release_pages(self._address + head, pages):
            content[:head] = content[head + pages :] = 0
        else:
            self.write(0)


class MirroredBuffer(Buffer):
    """`array` is a copy, and all of it moves each time: ai-edge-litert 2.3 reads and writes only whole buffers."""

    mirrored = True

    def __init__(self, handle: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        super().__init__(np.empty(shape, dtype))
        self._handle = handle

    def publish(self) -> None:
        self._handle.write(self.array)

    def fetch(self) -> NDArray[Any]:
        self.array[...] = self._handle.read(self.array.size, self.array.dtype).reshape(self.array.shape)
        return self.array


def buffer_of(handle: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Buffer:
    """A LiteRT tensor buffer, set to zeros."""
    if (address := host_memory.host_address(handle)) is None:
        _warn_of_copies()
    buffer = MirroredBuffer(handle, shape, dtype) if address is None else MappedBuffer(handle, address, shape, dtype)
    buffer.clear()
    return buffer


def stacked(buffers: Sequence[Buffer]) -> NDArray[Any] | None:
    """One view of all the buffers, along a new first axis, if they lie evenly spaced. Keep them while you use it."""
    first, addresses = buffers[0].array, [buffer.array.ctypes.data for buffer in buffers]
    strides = set(np.diff(addresses).tolist()) or {0}
    if len(strides) > 1 or any(buffer.array.shape != first.shape for buffer in buffers):
        return None
    return np.lib.stride_tricks.as_strided(first, (len(buffers), *first.shape), (*strides, *first.strides))


@functools.cache
def _warn_of_copies() -> None:
    _LOGGER.warning("LiteRT's buffers cannot be mapped here, so every step copies the whole cache. That is slow.")
