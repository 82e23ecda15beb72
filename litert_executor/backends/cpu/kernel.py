"""The CPU back end: our own attention and matmul kernels, which attention.h and linear.h declare."""

import ctypes
import enum
import functools
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from litert_executor.backends.interface import Backend, CachedSequence, SequenceRows
from litert_executor.backends.kv_cache import BlockPool, KvCache, KvSpec
from litert_executor.backends.litert import c_api
from litert_executor.backends.litert.c_api import Handle
from litert_executor.backends.litert.device import platform_name
from litert_executor.backends.litert.graph import Bindable, Signature
from litert_executor.backends.litert.host_memory import is_lack_of_memory
from litert_executor.bundle.contract import Role, Shape
from litert_executor.errors import AcceleratorError
from litert_executor.store import storage

LIBRARY_PATH = Path(__file__).with_name("_kernels.abi3.so")  # installing the package builds it, if there is a compiler
ATTENTION = "litert_executor.attention"
LINEAR = "litert_executor.linear"
_REVISION = 3  # Raise it when the kernels' rounding changes, so that no saved KV cache is used again.
OPERANDS_REVISION = 5  # Raise it, in operation.c too, when the kernels' interface changes.
# How long an idle thread spins, in microseconds. Without XNNPACK's threads on the same cores, it outlasts the host's
# work between two passes.
_SPIN_BESIDE_XNNPACK = 5
_SPIN_ALONE = 1000
_CHEAP_TOKENS = 512  # in a cache this short, attention is a small part of a pass
_FAULTS = {
    1: "An operation of the CPU was given tensors that do not fit each other. Convert the bundle again.",
    2: "There is no memory left for a pass. Shorten the text, or free some memory.",
    3: "A key or a value is beyond the range of the float16 KV cache, ±65,504, so the text cannot go on. Convert the "
    "checkpoint again with a --calibration file that has such prompts, or with --quantize none: the cache is then "
    "float32.",
}


class Mode(enum.IntEnum):
    """Which keys an attention operation reads, and whether it writes any."""

    READS_CACHE = 0
    WRITES_ROWS = 1
    READS_ROWS = 2
    SCORES_CACHE = 3


class View(NamedTuple):
    """Where [heads, rows, head_size] lies in a tensor, counted in floats."""

    offset: int = 0
    head_stride: int = 0
    row_stride: int = 0


class Plan(NamedTuple):
    """What one attention operation in a graph does."""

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
    has_linears: bool  # whether matmuls with quantized weights are ours too, or XNNPACK's

    @classmethod
    def of(cls, quantize: str) -> "Recipe":
        has_linears = quantize in ("int8", "int4") and bool(kernel_library().linear_pays())
        return cls(is_half=quantize != "none", has_linears=has_linears)

    @property
    def name(self) -> str:
        return f"{'linears' if self.has_linears else 'attention'}{_REVISION}"


class _Sequence(ctypes.Structure):
    _fields_ = (
        ("blocks", ctypes.POINTER(ctypes.c_size_t)),  # two numbers for each: the address of its slab, and its index
        ("block_count", ctypes.c_int32),
        ("length", ctypes.c_int32),
        ("rows", ctypes.c_int32),
    )

    @classmethod
    def of(cls, cache: KvCache, length: int, rows: int) -> "_Sequence":
        table = [number for block in cache.blocks for number in (block.slab.address, block.index)]
        return cls((ctypes.c_size_t * len(table))(*table), len(cache.blocks), length, rows)


class _Shared(ctypes.Structure):
    """The operations' user data, as operation.c declares it."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("attention", "linear", "get_memory", "get_size")),
        ("rows", ctypes.c_int32),
        ("status", ctypes.c_int32),
    )


@functools.cache
def kernel_library() -> ctypes.CDLL:
    """Our C library. Raises OSError if it cannot be loaded."""
    library = ctypes.CDLL(str(LIBRARY_PATH))
    library.attention_variant.restype = ctypes.c_char_p
    for create in (library.pool_create, library.attention_create, library.linear_create):
        create.restype = ctypes.c_void_p
    return library


def obstacle() -> str | None:
    """Why the kernel cannot run here, and what would help, if it cannot."""
    try:
        if not hasattr(kernel_library(), f"operands_revision_{OPERANDS_REVISION}"):
            return "its kernel was built from older sources. Install litert-executor again"
        return None if variant() else "this processor has neither AVX2 nor NEON"
    except OSError as error:
        if is_lack_of_memory(error):
            raise
        cause = f"cannot be loaded ({error})" if LIBRARY_PATH.exists() else "was not built"
        return f"its kernel {cause}. Install a C compiler, and then litert-executor again"


def variant() -> str:
    """The vector instructions that it uses here."""
    return (kernel_library().attention_variant(0) or b"").decode()


class CpuBackend(Backend):
    """Runs fused graphs. Attention reads each sequence's blocks in place, so no sequence is ever copied or swapped."""

    has_fixed_slots = False

    def __init__(self, caches: Sequence[tuple[int, int]], threads: int, recipe: Recipe) -> None:
        """Each of `caches` is a layer's KV heads and head size."""
        dtype = np.dtype(np.float16 if recipe.is_half else np.float32)
        self.pool = BlockPool([KvSpec(*cache, dtype) for cache in caches for _ in "kv"], uses_huge_pages=True)
        self.skips_padding = recipe.has_linears
        self.numerics = storage.short_hash(f"{recipe.name} {dtype} {variant()} {platform_name()}")
        self._in_pass: object = None  # keeps alive the memory that the kernel has pointers to

        self._library = kernel_library()
        self._handles: list[tuple[str, ctypes.c_void_p]] = []
        finalizer = weakref.finalize(self, _destroy, self._handles)
        finalizer.atexit = False  # an app's atexit handler may still use the model

        thread_pool = self._create("pool", threads, _SPIN_ALONE if recipe.has_linears else _SPIN_BESIDE_XNNPACK)
        shapes = _integers([size for cache in caches for size in cache])
        self._attention = self._create("attention", thread_pool, 0, recipe.is_half, len(caches), shapes)
        self._shared = _Shared(
            attention=self._attention,
            linear=self._create("linear", thread_pool, 0) if recipe.has_linears else None,
            get_memory=ctypes.cast(c_api.function("GetTensorBufferHostMemory"), ctypes.c_void_p),
            get_size=ctypes.cast(c_api.function("GetTensorBufferPackedSize"), ctypes.c_void_p),
        )

    def register(self, options: Handle) -> None:
        """Adds the kernels to a graph's options, as custom operations."""
        operations = {ATTENTION: self._library.attention_operation}
        if self._shared.linear:
            operations[LINEAR] = self._library.linear_operation
        for name, operation in operations.items():
            c_api.call("AddCustomOpKernelOption", options, name.encode(), 1, operation, ctypes.byref(self._shared))

    def bind(self, graph: Bindable, names: Mapping[Shape, str]) -> dict[Shape, Signature]:
        self.cache_sizes = tuple(sorted(shape.slots for shape in names if shape.role is Role.DECODE))
        return {shape: graph.bind(name) for shape, name in names.items()}

    def new_cache(self) -> KvCache:
        return KvCache(self.pool)

    def cache_size(self, length: int) -> int:
        return self.smallest_size(length)

    def cost_class(self, tokens: int) -> int:
        return (tokens // _CHEAP_TOKENS).bit_length()

    def activate(self, sequences: Sequence[CachedSequence], *, is_repeatable: bool) -> None:
        self._library.attention_begin(self._attention, 0, None, None, 0)  # forgets the last pass's block tables
        self._in_pass = None

    def begin_pass(self, signature: Signature, sequences: Sequence[SequenceRows], window: int | None) -> None:
        self._begin(sequences, window)

    def begin_draft(self, sequence: CachedSequence, window: int | None) -> NDArray[np.intp]:
        self._begin([SequenceRows(*sequence, parents=[-1], positions=[sequence.length])], window)
        return np.arange(min(sequence.length, self.cache_sizes[-1]))

    def check_pass(self) -> None:
        """Raises if an operation has failed since the pass began."""
        _check(self._shared.status)

    def commit(self, sequence: CachedSequence, shape: Shape, first_row: int, path: Sequence[int]) -> None:
        is_in_place = path[-1] == len(path) - 1  # the pass wrote each row after the cached slots
        if not is_in_place:
            accepted = _Sequence.of(*sequence, rows=len(path))
            _check(self._library.attention_commit(self._attention, ctypes.byref(accepted), _integers(path)))

    def _begin(self, sequences: Sequence[SequenceRows], window: int | None) -> None:
        tables = (_Sequence * len(sequences))()
        parents: list[int] = []
        for index, (cache, length, own_parents, _) in enumerate(sequences):
            cache.reserve(length, length + len(own_parents))
            tables[index] = _Sequence.of(cache, length, len(own_parents))
            parents += own_parents
        self._in_pass = tables, [sequence.cache.blocks[:] for sequence in sequences]
        self._shared.rows = len(parents)
        self._shared.status = 0
        _check(self._library.attention_begin(self._attention, len(tables), tables, _integers(parents), window or 0))

    def _create(self, kind: str, *arguments: object) -> ctypes.c_void_p:
        handle = ctypes.c_void_p(getattr(self._library, f"{kind}_create")(*arguments))
        if not handle:
            raise AcceleratorError(
                "There is too little memory for the kernels and their threads. Free some, or use fewer threads.",
                accelerator="cpu",
            )
        self._handles.append((kind, handle))
        return handle


def _integers(values: Sequence[int]) -> Any:
    return (ctypes.c_int32 * len(values))(*values)


def _destroy(handles: list[tuple[str, ctypes.c_void_p]]) -> None:
    for kind, handle in reversed(handles):
        getattr(kernel_library(), f"{kind}_destroy")(handle)


def _check(status: int) -> None:
    if status:
        raise AcceleratorError(_FAULTS[status], accelerator="cpu")
