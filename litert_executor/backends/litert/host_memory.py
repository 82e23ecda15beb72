"""The host's memory: where LiteRT's buffers lie in it, giving pages back, and finding out early that it is short."""

import contextlib
import ctypes
import errno
import functools
import mmap
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from litert_executor.backends.litert import c_api
from litert_executor.backends.litert.c_api import Handle, TensorType
from litert_executor.errors import AcceleratorError

READ, WRITE, READ_WRITE = range(3)  # LiteRtTensorBufferLockMode
_ALIGNMENT = 64
_WINDOWS_COMMIT_LIMIT = 1455  # the error for a full paging file, which Python does not translate to ENOMEM
_HEADROOM = 48 << 20  # for the small allocations of one step of a load, or of the first passes


def host_address(handle: Handle) -> int | None:
    """The address of a buffer in the host's memory. None for one on an accelerator."""
    try:
        return c_api.get("GetTensorBufferHostMemory", handle).value
    except c_api.CallError:
        return None


@contextlib.contextmanager
def locked(handle: Handle, mode: int) -> Iterator[int]:
    """Locks an accelerator's buffer for the block, and yields the address at which the host sees it."""
    address = ctypes.c_void_p()
    status = c_api.function("LockTensorBuffer")(handle, ctypes.byref(address), mode)
    if status:
        raise AcceleratorError(
            f"LiteRT could not lock a buffer of the accelerator (status {status}). Load the model again."
        )
    try:
        assert address.value
        yield address.value
    finally:
        c_api.call("UnlockTensorBuffer", handle)


def evenly_spaced(tensor: TensorType, size: int, count: int) -> list[Handle]:
    """Host buffers of `size` bytes each, one after another in one block of memory."""
    stride = (size // _ALIGNMENT + 2) * _ALIGNMENT  # XNNPACK's kernels read a little past a tensor's end
    block = mmap.mmap(-1, count * stride, access=mmap.ACCESS_COPY)
    begin = ctypes.addressof(ctypes.c_byte.from_buffer(block))
    handles = []
    for index in range(count):
        address = ctypes.c_void_p(begin + index * stride)
        pointer = c_api.get(
            "CreateTensorBufferFromHostMemory", ctypes.byref(tensor), address, ctypes.c_size_t(size), None
        )
        handles.append(Handle("TensorBuffer", pointer, block))
    return handles


def release_pages(address: int, size: int) -> bool:
    """Gives whole pages back to the system, after which they read as zeros. Only Linux promises that."""
    return sys.platform == "linux" and _madvise()(address, size, mmap.MADV_DONTNEED) == 0


def require_memory(allocated: int = 0, mapped: int = 0) -> None:
    """Raises OSError unless the process's limits leave room for these bytes of heap and of mapped files, and some more.

    Call it before a step in which a native library allocates. LiteRT, tokenizers and the C library's thread-local
    storage all end the process when an allocation fails. The trial mappings are never touched, so they cost nothing.
    """
    if sys.platform == "linux":
        with mmap.mmap(-1, allocated + _HEADROOM, access=mmap.ACCESS_COPY):
            mmap.mmap(-1, mapped or 1, flags=mmap.MAP_PRIVATE, prot=0).close()


@contextlib.contextmanager
def explaining_lack_of_memory(model: Path, accelerator: str) -> Iterator[None]:
    """Raises an `AcceleratorError` that names memory, if a block that loads a model runs out of it or is about to."""
    try:
        require_memory()
        yield
    except (MemoryError, OSError, ImportError) as error:
        if not isinstance(error, MemoryError) and not is_lack_of_memory(error):
            raise
        raise AcceleratorError(
            f"There is too little memory to load {model}. Free some, raise the process's limit (ulimit -v), use fewer "
            "threads, or convert the model with --quantize int4.",
            accelerator=accelerator,
        ) from None


def is_lack_of_memory(error: OSError | ImportError) -> bool:
    """Whether an error means that memory ran out. The dynamic loader says so only in words."""
    if getattr(error, "winerror", None) == _WINDOWS_COMMIT_LIMIT:
        return True
    return getattr(error, "errno", None) == errno.ENOMEM or "failed to map segment" in str(error)


@functools.cache
def _madvise() -> Any:
    prototype = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    return prototype(("madvise", ctypes.CDLL(None)))
