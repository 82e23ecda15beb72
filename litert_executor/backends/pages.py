"""Memory for the KV cache and for packed weights, straight from the system, to which it goes back when it is freed."""

import contextlib
import mmap

import numpy as np
from numpy.typing import NDArray

_HUGE_PAGE = 2 << 20


def new_pages(size: int, *, uses_huge_pages: bool) -> NDArray[np.uint8]:
    """Zeroed memory that takes no room until it is touched. Raises OSError if there is none left."""
    # A huge page is taken whole, so the last one is used only if little of it would be wasted.
    huge_bytes = (size + min(size // 8, _HUGE_PAGE - 1)) // _HUGE_PAGE * _HUGE_PAGE if uses_huge_pages else 0
    alignment = _HUGE_PAGE if huge_bytes else mmap.PAGESIZE
    mapping = mmap.mmap(-1, max(size, huge_bytes) + alignment, access=mmap.ACCESS_COPY)
    memory = np.frombuffer(mapping, np.uint8)
    start = -memory.ctypes.data % alignment
    if huge_bytes and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):  # the system has none
            mapping.madvise(mmap.MADV_HUGEPAGE, start, huge_bytes)
    return memory[start : start + size]
