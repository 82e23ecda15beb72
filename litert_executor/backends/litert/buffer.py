"""The buffers of a signature's ports, which the host reads and writes as numpy arrays."""

import contextlib
import ctypes
import math
import mmap
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from litert_executor.backends.litert import host_memory
from litert_executor.backends.litert.c_api import Handle


class Buffer:
    """One port's memory, on the host or on an accelerator."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def editing(self) -> contextlib.AbstractContextManager[NDArray[Any]]:
        """Its content, to change in place until the block ends."""
        raise NotImplementedError

    def reading(self) -> contextlib.AbstractContextManager[NDArray[Any]]:
        """Its content, to read without a copy until the block ends."""
        return self.editing()

    def fetch(self) -> NDArray[Any]:
        """Its content, which is valid until the buffer is next written."""
        raise NotImplementedError

    def write(self, values: Any) -> None:
        raise NotImplementedError

    def clear(self) -> None:
        self.write(0)


class HostBuffer(Buffer):
    """A buffer that is only a numpy array."""

    def __init__(self, array: NDArray[Any]) -> None:
        self.array = array
        self.shape = array.shape
        self.dtype = array.dtype
        self._editing = contextlib.nullcontext(array)

    def editing(self) -> contextlib.AbstractContextManager[NDArray[Any]]:
        return self._editing

    def fetch(self) -> NDArray[Any]:
        return self.array

    def write(self, values: Any) -> None:
        self.array[...] = values


class MappedBuffer(HostBuffer):
    """A LiteRT buffer in the host's memory, of which `array` is a view."""

    def __init__(self, handle: Handle, address: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        super().__init__(_view(handle, address, shape, dtype))
        self._address = address

    def clear(self) -> None:
        """Sets it to zeros. Where it can, it also frees the pages until they are written again."""
        content = self.array.reshape(-1).view(np.uint8)
        first_page = -self._address % mmap.PAGESIZE
        page_bytes = max(content.size - first_page, 0) // mmap.PAGESIZE * mmap.PAGESIZE
        if page_bytes and host_memory.release_pages(self._address + first_page, page_bytes):
            content[:first_page] = 0
            content[first_page + page_bytes :] = 0
        else:
            self.write(0)


class DeviceBuffer(Buffer):
    """An accelerator's memory, which the host sees only while it holds the lock."""

    def __init__(
        self, handle: Handle, shape: tuple[int, ...], dtype: np.dtype[Any], padded_shape: tuple[int, ...]
    ) -> None:
        """The memory is an array of `padded_shape`, whose first corner is the tensor."""
        self._handle = handle
        self._padded_shape = padded_shape
        self._corner: tuple[Any, ...] = (*map(slice, shape), ...)
        self.shape = shape
        self.dtype = dtype

    def editing(self) -> contextlib.AbstractContextManager[NDArray[Any]]:
        return self._locked(host_memory.READ_WRITE)

    def reading(self) -> contextlib.AbstractContextManager[NDArray[Any]]:
        return self._locked(host_memory.READ)

    def fetch(self) -> NDArray[Any]:
        with self.reading() as array:
            return array.copy()

    def write(self, values: Any) -> None:
        with self._locked(host_memory.WRITE) as array:
            array[...] = values

    @contextlib.contextmanager
    def _locked(self, mode: int) -> Iterator[NDArray[Any]]:
        with host_memory.locked(self._handle, mode) as address:
            padded = _view(self._handle, address, self._padded_shape, self.dtype)
            if mode == host_memory.WRITE and self._padded_shape != self.shape:
                padded[...] = 0  # this lock does not promise the old content, and a chip may compute on the padding
            yield padded[self._corner]


def buffer_of(handle: Handle, shape: tuple[int, ...], dtype: np.dtype[Any], padded_shape: tuple[int, ...]) -> Buffer:
    """Wraps a LiteRT tensor buffer, and sets it to zeros. Only an accelerator's is ever padded."""
    address = host_memory.host_address(handle)
    if address is None:
        buffer: Buffer = DeviceBuffer(handle, shape, dtype, padded_shape)
    else:
        buffer = MappedBuffer(handle, address, shape, dtype)
    buffer.clear()
    return buffer


def stacked(buffers: Sequence[Buffer]) -> NDArray[Any] | None:
    """One view of all the buffers, along a new first axis. None unless they follow each other at even steps.

    Any two buffers are evenly spaced, but numpy can crash on a view whose stride is as wide as the address space.
    The view does not keep the buffers alive.
    """
    arrays = [buffer.array for buffer in buffers if isinstance(buffer, HostBuffer) and buffer.shape == buffers[0].shape]
    strides = set(np.diff([array.ctypes.data for array in arrays]).tolist()) or {0}
    if len(strides) > 1 or len(arrays) < len(buffers):
        return None
    if not 0 <= min(strides) <= arrays[0].nbytes + mmap.PAGESIZE:
        return None
    return np.lib.stride_tricks.as_strided(arrays[0], (len(arrays), *arrays[0].shape), (*strides, *arrays[0].strides))


def _view(handle: Handle, address: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    memory: Any = (ctypes.c_byte * (math.prod(shape) * dtype.itemsize)).from_address(address)
    memory.owner = handle  # so that no view outlives its memory
    return np.frombuffer(memory, dtype).reshape(shape)
