"""The attention kernel, which attention.h declares. Installing the package builds it, if there is a C compiler."""

import ctypes
import enum
import functools
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from drafters.errors import Error
from litert_executor import storage
from litert_executor.runtime import c_api
from litert_executor.runtime.c_api import Handle
from litert_executor.runtime.device import platform_name

OPERATION = "litert_executor.attention"
REVISION = 1  # raise it when the operation's operands or its rounding change, so that nothing cached is used again
_LIBRARY = Path(__file__).with_name("_attention.abi3.so")
_FAULTS = {
    1: "The CPU's attention was given tensors that do not fit each other. Convert the bundle again.",
    2: "There is no memory left for the KV cache. Shorten the text, or free some memory.",
}


class Mode(enum.IntEnum):
    READS_CACHE = 0
    WRITES_ROWS = 1
    READS_ROWS = 2
    SCORES_CACHE = 3


class View(NamedTuple):
    offset: int = 0
    head_stride: int = 0
    row_stride: int = 0


class Plan(NamedTuple):
    mode: Mode
    cache: int
    group: int
    rows: int
    slides: bool
    rotates: bool
    queries: View
    keys: View = View()
    values: View = View()

    def packed(self) -> NDArray[np.int32]:
        return np.array([*self[:6], *self.queries, *self.keys, *self.values], np.int32)


class _Operation(ctypes.Structure):
    _fields_ = (
        ("attention", ctypes.c_void_p),
        ("get_memory", ctypes.c_void_p),
        ("get_size", ctypes.c_void_p),
        ("status", ctypes.c_int32),
    )


def obstacle() -> str | None:
    """Why the kernel cannot run here, and what would help, if it cannot."""
    try:
        return None if variant() else "this processor has neither AVX2 nor NEON"
    except OSError as error:
        cause = f"cannot be loaded ({error})" if _LIBRARY.exists() else "was not built"
        return f"its kernel {cause}. Install a C compiler, and then litert-executor again"


def variant() -> str:
    """The vector instructions that it uses here."""
    return (_library().attention_variant(0) or b"").decode()


class Attention:
    """The KV cache and the threads that a model's attention operations share. Use it from one thread at a time."""

    def __init__(self, caches: Sequence[tuple[int, int]], context: int, threads: int, *, is_half: bool) -> None:
        """Each of `caches` is a layer's KV heads and head size."""
        self.caches, self.dtype = caches, np.dtype(np.float16 if is_half else np.float32)
        self.arithmetic = storage.short_hash(f"{REVISION} {variant()} {platform_name()}")  # all that it rounds by
        self._library, shapes = _library(), _integers([size for cache in caches for size in cache])
        self._pointer = ctypes.c_void_p(
            self._library.attention_create(0, threads, is_half, context, len(caches), shapes)
        )
        if not self._pointer:
            raise Error(f"A KV cache of {context:,} slots cannot be set up for {threads} threads. Check the memory.")
        weakref.finalize(self, self._library.attention_destroy, self._pointer).atexit = False
        getters = (c_api.function(f"GetTensorBuffer{what}") for what in ("HostMemory", "PackedSize"))
        self._operation = _Operation(self._pointer, *(ctypes.cast(getter, ctypes.c_void_p) for getter in getters))

    def register(self, options: Handle) -> None:
        operation = self._library.attention_operation
        c_api.call("AddCustomOpKernelOption", options, OPERATION.encode(), 1, operation, ctypes.byref(self._operation))

    def begin(self, length: int, parents: Sequence[int], window: int | None) -> None:
        """The next pass is a tree after `length` cached tokens. In sliding layers, a row sees `window` before it."""
        self._operation.status = 0
        _check(self._library.attention_begin(self._pointer, length, len(parents), _integers(parents), window or 0))

    def check_pass(self) -> None:
        """Raises if an operation has failed since `begin`."""
        _check(self._operation.status)

    def keep(self, length: int, rows: Sequence[int]) -> None:
        """Caches these rows of the last pass, after `length` tokens."""
        _check(self._library.attention_keep(self._pointer, length, len(rows), _integers(rows)))

    def read(self, length: int) -> list[NDArray[Any]]:
        """Each layer's keys and then its values, all shaped [length, kv_heads, head_size]."""
        parts = [np.empty((length, *cache), self.dtype) for cache in self.caches for _ in "kv"]
        for index in range(len(self.caches)):
            self._copy(index, parts[2 * index : 2 * index + 2], length, inward=False)
        return parts

    def write(self, parts: Sequence[NDArray[Any]], length: int) -> None:
        """`parts` are as `read` gives them."""
        if [part.shape for part in parts] != [(length, *cache) for cache in self.caches for _ in "kv"]:
            raise Error("The cached rows do not have this model's shapes. Start again from the messages.")
        for index in range(len(self.caches)):
            pair = [np.ascontiguousarray(part, self.dtype) for part in parts[2 * index : 2 * index + 2]]
            self._copy(index, pair, length, inward=True)

    def truncate(self, length: int) -> None:
        self._library.attention_truncate(self._pointer, length)

    def _copy(self, index: int, pair: Sequence[NDArray[Any]], length: int, *, inward: bool) -> None:
        keys, values = (ctypes.c_void_p(part.ctypes.data) for part in pair)
        _check(self._library.attention_copy(self._pointer, index, length, keys, values, inward))


def _integers(values: Sequence[int]) -> Any:
    return (ctypes.c_int32 * len(values))(*values)


def _check(status: int) -> None:
    if status:
        raise Error(_FAULTS[status])


@functools.cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(str(_LIBRARY))
    library.attention_variant.restype, library.attention_create.restype = ctypes.c_char_p, ctypes.c_void_p
    return library
