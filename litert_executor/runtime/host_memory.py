"""What the C APIs of LiteRT and the system can do with memory, and ai-edge-litert 2.3's Python API cannot."""

import contextlib
import ctypes
import functools
import mmap
import sys
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ai_edge_litert
from ai_edge_litert.compiled_model import TensorBuffer

from drafters.errors import Error

READ, WRITE, READ_WRITE = range(3)  # LiteRtTensorBufferLockMode
_CAPSULE_NAME = b"LiteRtTensorBuffer"
_ALIGNMENT = 64
_TYPE_BYTES = 1024  # far more than a LiteRtRankedTensorType, which we only pass on

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)


def host_address(handle: Any) -> int | None:
    """Where the buffer lies in this process's heap, if it does."""
    address = ctypes.c_void_p()
    failed = _litert_library().LiteRtGetTensorBufferHostMemory(_pointer(handle), ctypes.byref(address))
    return None if failed else address.value


@contextlib.contextmanager
def locked(handle: Any, mode: int) -> Iterator[int]:
    """The address at which the host may see an accelerator's buffer during the block."""
    library, pointer, address = _litert_library(), _pointer(handle), ctypes.c_void_p()
    if status := library.LiteRtLockTensorBuffer(pointer, ctypes.byref(address), mode):
        raise Error(f"LiteRT could not lock a buffer of the accelerator (status {status}). Load the model again.")
    try:
        assert address.value
        yield address.value
    finally:
        _succeed(library.LiteRtUnlockTensorBuffer(pointer))


def evenly_spaced(example: Any, count: int) -> list[Any] | None:
    """Buffers like `example`, one after another in one block of memory. None if it is not a host buffer."""
    if host_address(example) is None or sys.platform == "win32":
        return None
    library = _litert_library()
    tensor_type, size = ctypes.create_string_buffer(_TYPE_BYTES), ctypes.c_size_t()
    _succeed(library.LiteRtGetTensorBufferTensorType(_pointer(example), tensor_type))
    _succeed(library.LiteRtGetTensorBufferSize(_pointer(example), ctypes.byref(size)))
    stride = (size.value // _ALIGNMENT + 2) * _ALIGNMENT  # XNNPACK's kernels read a little past a tensor's end
    block = mmap.mmap(-1, count * stride, flags=mmap.MAP_PRIVATE)
    begin, handles = ctypes.addressof(ctypes.c_byte.from_buffer(block)), []
    for index in range(count):
        pointer, address = ctypes.c_void_p(), ctypes.c_void_p(begin + index * stride)
        _succeed(
            library.LiteRtCreateTensorBufferFromHostMemory(tensor_type, address, size, None, ctypes.byref(pointer))
        )
        handles.append(TensorBuffer(_new_capsule(pointer, _CAPSULE_NAME, None)))
        weakref.finalize(handles[-1], _destroy, library, pointer, block).atexit = False
    return handles


def release_pages(address: int, size: int) -> bool:
    """Gives whole pages back to the system, after which they read as zeros. Only Linux promises that."""
    return sys.platform == "linux" and _madvise()(address, size, mmap.MADV_DONTNEED) == 0


def release_free_heap() -> None:
    """glibc would keep what closed graphs have freed, which is over 100 MB, for as long as the process lives."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(ctypes.c_size_t(0))


def _pointer(handle: Any) -> ctypes.c_void_p:
    return ctypes.c_void_p(_capsule_pointer(handle.capsule, _CAPSULE_NAME))


def _succeed(status: int) -> None:
    if status:
        raise RuntimeError(f"LiteRT refused a call on a buffer, with status {status}.")


def _destroy(library: ctypes.CDLL, pointer: ctypes.c_void_p, block: mmap.mmap) -> None:
    """Takes `block` so that it is unmapped only when its last buffer has gone."""
    library.LiteRtDestroyTensorBuffer(pointer)


@functools.cache
def _litert_library() -> ctypes.CDLL:
    return ctypes.CDLL(str(min(Path(ai_edge_litert.__file__).parent.glob("libLiteRt.*"))))


@functools.cache
def _madvise() -> Any:
    return ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(
        ("madvise", ctypes.CDLL(None))
    )
