"""A LiteRT tensor buffer that the host reads and writes as a numpy array."""

import ctypes
import functools
import logging
import math
import mmap
import sys
from pathlib import Path
from typing import Any

import ai_edge_litert
import numpy as np
from numpy.typing import NDArray

_LOGGER = logging.getLogger(__name__)


class Buffer:
    """Change `array` and then `publish`; `fetch` what a run wrote.

    `array` is the buffer's own memory where the host can map it, and then neither call copies anything. Otherwise it is
    a mirror, and they copy all of it: ai-edge-litert 2.3 reads and writes only whole buffers. It starts as zeros.
    """

    def __init__(self, handle: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self.handle = handle
        self._address = host_address(handle)
        self.array: NDArray[Any]
        if self._address is None:
            _warn_of_copies()
            self.array = np.empty(shape, dtype)
        else:
            memory: Any = (ctypes.c_byte * (math.prod(shape) * dtype.itemsize)).from_address(self._address)
            memory.owner = handle  # so that no view outlives its memory
            self.array = np.frombuffer(memory, dtype).reshape(shape)
        self.clear()

    def write(self, values: Any) -> None:
        self.array[...] = values
        self.publish()

    def publish(self) -> None:
        if self._address is None:
            self.handle.write(self.array)

    def fetch(self) -> NDArray[Any]:
        if self._address is None:
            self.array[...] = self.handle.read(self.array.size, self.array.dtype).reshape(self.array.shape)
        return self.array

    def clear(self) -> None:
        """Zeroes the buffer. On Linux its pages also go back to the system until they are written again."""
        content = self.array.reshape(-1).view(np.uint8)
        if self._address is not None and sys.platform == "linux":
            head = -self._address % mmap.PAGESIZE
            pages = max(content.size - head, 0) // mmap.PAGESIZE * mmap.PAGESIZE
            if pages and _madvise()(self._address + head, pages, mmap.MADV_DONTNEED) == 0:
                content[:head] = content[head + pages :] = 0
                return
        self.write(0)


def host_address(handle: Any) -> int | None:
    """Where the buffer lies in this process's heap, if it does. The Python API does not say, so we ask the C API."""
    if (library := _litert_library()) is None:
        return None
    address = ctypes.c_void_p()
    pointer = ctypes.c_void_p(_capsule_pointer(handle.capsule, b"LiteRtTensorBuffer"))
    failed = library.LiteRtGetTensorBufferHostMemory(pointer, ctypes.byref(address))
    return None if failed else address.value


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@functools.cache
def _litert_library() -> ctypes.CDLL | None:
    paths = sorted(Path(ai_edge_litert.__file__).parent.glob("libLiteRt.*"))
    return ctypes.CDLL(str(paths[0])) if paths else None


@functools.cache
def _madvise() -> Any:
    return ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(
        ("madvise", ctypes.CDLL(None))
    )


@functools.cache
def _warn_of_copies() -> None:
    _LOGGER.warning("LiteRT's buffers cannot be mapped here, so every step copies the whole cache. That is slow.")
