"""The CPU's own operations, which attention.h and linear.h declare."""

import ctypes
import enum
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from litert_executor.backends.cpu import library
from litert_executor.backends.cpu.library import kernel_library
from litert_executor.backends.litert import c_api
from litert_executor.backends.litert.c_api import Handle
from litert_executor.backends.litert.device import platform_name
from litert_executor.backends.litert.host_memory import is_lack_of_memory
from litert_executor.errors import AcceleratorError, Error
from litert_executor.store import storage

ATTENTION, LINEAR = "litert_executor.attention", "litert_executor.linear"
_REVISION = 3  # raise it when the operations' rounding changes, so that no saved cache entry is used again
OPERANDS_REVISION = 4  # raise it, in operation.c too, when their operands change, so that no derived graph is
# How long an idle thread spins, in microseconds. Without XNNPACK's threads on the same cores, it outlasts the host's
# work between two passes.
_SPIN_BESIDE_XNNPACK, _SPIN_ALONE = 5, 1000
_FAULTS = {
    1: "An operation of the CPU was given tensors that do not fit each other. Convert the bundle again.",
    2: "There is no memory left for a pass or for the KV cache. Shorten the text, or free some memory.",
    3: "A key or a value is beyond the range of the float16 KV cache, ±65,504, so the text cannot go on. Convert the "
    "checkpoint again with a --calibration file that has such prompts, or with --quantize none: the cache is then "
    "float32.",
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
    first_head: int = 0
    kv_heads: int = 0  # that it reads; 0 for all

    def packed(self) -> NDArray[np.int32]:
        return np.array([*self[:6], *self.queries, *self.keys, *self.values, *self[-2:]], np.int32)


class Recipe(NamedTuple):
    """What the CPU does itself for a bundle."""

    is_half: bool  # whether the KV cache is float16
    has_linears: bool  # whether products with quantized weights are ours too, or XNNPACK's

    @classmethod
    def of(cls, quantize: str) -> "Recipe":
        return cls(quantize != "none", quantize in ("int8", "int4") and bool(kernel_library().linear_pays()))

    @property
    def name(self) -> str:
        return f"{'linears' if self.has_linears else 'attention'}{_REVISION}"


class _Shared(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("attention", "linear", "get_memory", "get_size")),
        ("rows", ctypes.c_int32),
        ("status", ctypes.c_int32),
    )


def obstacle() -> str | None:
    """Why the kernel cannot run here, and what would help, if it cannot."""
    try:
        if not hasattr(kernel_library(), f"operands_revision_{OPERANDS_REVISION}"):
            return "its kernel was built from older sources. Install litert-executor again"
        return None if variant() else "this processor has neither AVX2 nor NEON"
    except OSError as error:
        if is_lack_of_memory(error):
            raise
        cause = f"cannot be loaded ({error})" if library.PATH.exists() else "was not built"
        return f"its kernel {cause}. Install a C compiler, and then litert-executor again"


def variant() -> str:
    """The vector instructions that it uses here."""
    return (kernel_library().attention_variant(0) or b"").decode()


class Kernels:
    """The KV cache and the threads that a model's operations share. Use it from one thread at a time."""

    def __init__(self, caches: Sequence[tuple[int, int]], context: int, threads: int, recipe: Recipe) -> None:
        """Each of `caches` is a layer's KV heads and head size. `context` is only a limit: the cache grows with use."""
        self.caches, self.dtype = caches, np.dtype(np.float16 if recipe.is_half else np.float32)
        self.skips_padding = recipe.has_linears
        # All that it rounds by.
        self.arithmetic = storage.short_hash(f"{recipe.name} {self.dtype} {variant()} {platform_name()}")
        self._library, shapes = kernel_library(), _integers([size for cache in caches for size in cache])
        weakref.finalize(self, _destroy, made := list[tuple[str, ctypes.c_void_p]]()).atexit = False

        def create(kind: str, *arguments: object) -> ctypes.c_void_p:
            if not (address := getattr(self._library, f"{kind}_create")(*arguments)):
                raise AcceleratorError(
                    f"There is too little memory for a KV cache and {threads} threads. Free some, or use fewer.",
                    accelerator="cpu",
                )
            made.append((kind, ctypes.c_void_p(address)))
            return made[-1][1]

        pool = create("pool", threads, _SPIN_ALONE if recipe.has_linears else _SPIN_BESIDE_XNNPACK)
        self._pointer = create("attention", pool, 0, recipe.is_half, context, len(caches), shapes)
        getters = (c_api.function(f"GetTensorBuffer{what}") for what in ("HostMemory", "PackedSize"))
        linear = create("linear", pool, 0) if recipe.has_linears else None
        self._shared = _Shared(self._pointer, linear, *(ctypes.cast(getter, ctypes.c_void_p) for getter in getters))

    def register(self, options: Handle) -> None:
        operations = {ATTENTION: self._library.attention_operation}
        operations |= {LINEAR: self._library.linear_operation} if self._shared.linear else {}
        for name, operation in operations.items():
            c_api.call("AddCustomOpKernelOption", options, name.encode(), 1, operation, ctypes.byref(self._shared))

    def begin(self, length: int, parents: Sequence[int], window: int | None) -> None:
        """The next pass is a tree after `length` cached tokens. In sliding layers, a row sees `window` before it."""
        self._shared.rows, self._shared.status = len(parents), 0
        _check(self._library.attention_begin(self._pointer, length, len(parents), _integers(parents), window or 0))

    def check_pass(self) -> None:
        """Raises if an operation has failed since `begin`."""
        _check(self._shared.status)

    def keep(self, length: int, rows: Sequence[int]) -> None:
        """Caches these rows of the last pass, after `length` tokens."""
        _check(self._library.attention_keep(self._pointer, length, len(rows), _integers(rows)))

    def copy(self, begin: int, entries: Sequence[NDArray[Any]], *, inward: bool) -> None:
        """Copies the slots from `begin` on. `entries` are each layer's K and V, [slots, kv_heads, head_size]."""
        count, wanted = len(entries[0]), [cache for cache in self.caches for _ in "kv"]
        if [(part.shape, part.dtype) for part in entries] != [((count, *shape), self.dtype) for shape in wanted]:
            raise Error("The cache entries do not have this model's shapes. Start again from the messages.")
        assert all(part.flags.c_contiguous for part in entries)
        for index in range(len(self.caches)):
            keys, values = (ctypes.c_void_p(part.ctypes.data) for part in entries[2 * index : 2 * index + 2])
            _check(self._library.attention_copy(self._pointer, index, begin, count, keys, values, inward))

    def truncate(self, length: int) -> None:
        self._library.attention_truncate(self._pointer, length)


def _integers(values: Sequence[int]) -> Any:
    return (ctypes.c_int32 * len(values))(*values)


def _destroy(made: list[tuple[str, ctypes.c_void_p]]) -> None:
    for kind, pointer in reversed(made):
        getattr(kernel_library(), f"{kind}_destroy")(pointer)


def _check(status: int) -> None:
    if status:
        raise AcceleratorError(_FAULTS[status], accelerator="cpu")
