"""The CPU back end: our own kernels, which attention.h, linear.h, rowwise.h and mixers.h declare."""

import ctypes
import enum
import functools
import itertools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import ai_edge_litert
import numpy as np
from numpy.typing import NDArray

from litert_executor.backends.cpu import library
from litert_executor.backends.interface import Backend, CachedSequence, SequenceRows
from litert_executor.backends.kv_cache import BlockPool, KvCache, KvSpec
from litert_executor.backends.litert import c_api
from litert_executor.backends.litert.c_api import Handle
from litert_executor.backends.litert.device import platform_name
from litert_executor.backends.litert.graph import Bindable, Signature
from litert_executor.backends.recurrent import Snapshot, StateLayout
from litert_executor.bundle import contract
from litert_executor.bundle.contract import Role, Shape
from litert_executor.errors import AcceleratorError
from litert_executor.store import storage

ATTENTION = "litert_executor.attention"
LINEAR = "litert_executor.linear"
ROWWISE = "litert_executor.rowwise"
MIXER = "litert_executor.mixer"
REFERENCE = "scalar"  # the instruction set with which the tests compare the others. It is too slow for use.
_REVISION = 4  # Raise it when the kernels' rounding changes, so that no saved KV cache is used again.
OPERANDS_REVISION = 10  # Raise it, in operation.c too, when the kernels' interface changes.
# How long an idle thread spins, in microseconds. Without XNNPACK's threads on the same cores, it outlasts the host's
# work between two passes.
_SPIN_BESIDE_XNNPACK = 5
_SPIN_ALONE = 1000
_CHEAP_TOKENS = 512  # in a cache this short, attention is a small part of a pass
_BIDIRECTIONAL = ("", "sliding", "all")  # in the order of attention.h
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


class Function(enum.IntEnum):
    """What the rowwise operation computes. The first two can also be a matmul's gate."""

    SILU = 1
    GELU = 2  # approximated by tanh
    SIGMOID = 3
    TANH = 4
    RSQRT = 5
    COSINE = 6
    SINE = 7
    RMS_NORM = 8
    SUM = 9
    MEAN = 10


class RowwisePlan(NamedTuple):
    function: Function
    size: int = 1  # of a row
    epsilon: float = 0.0

    def packed(self) -> NDArray[np.int32]:
        return np.array([self.function, self.size, np.float32(self.epsilon).view(np.int32)], np.int32)


class MixerShape(NamedTuple):
    width: int
    channels: int
    heads: int = 0  # a short convolution has none
    key_size: int = 0
    value_size: int = 0


class MixerPlan(NamedTuple):
    layer: int
    rows: int
    has_offsets: bool
    epsilon: float = 0.0

    def packed(self) -> NDArray[np.int32]:
        return np.array([*self[:3], np.float32(self.epsilon).view(np.int32)], np.int32)


def mixer_shapes(states: Sequence[Sequence[int]]) -> list[MixerShape]:
    """The mixers that have states of these shapes."""
    shapes: list[MixerShape] = []
    for state in states:
        if contract.is_window(state):
            shapes.append(MixerShape(width=state[1] + 1, channels=state[2]))
        else:
            shapes[-1] = MixerShape(*shapes[-1][:2], *state[1:])
    return shapes


class Recipe(NamedTuple):
    """What the CPU does itself for a bundle."""

    is_half: bool  # whether the KV cache is float16
    has_linears: bool  # whether the matmuls, norms and activations are ours too, or XNNPACK's

    @classmethod
    def of(cls, quantize: str) -> "Recipe":
        return cls(is_half=quantize != "none", has_linears=quantize in ("int8", "int4"))

    @property
    def name(self) -> str:
        return f"{'linears' if self.has_linears else 'attention'}{_REVISION}"


class Tensor(ctypes.Structure):
    """The memory of a contiguous array, which the caller keeps alive."""

    _fields_ = (("data", ctypes.c_void_p), ("bytes", ctypes.c_size_t))

    @classmethod
    def of(cls, array: NDArray[Any]) -> Self:
        return cls(array.ctypes.data, array.nbytes)

    @classmethod
    def array_of(cls, arrays: Sequence[NDArray[Any]]) -> Any:
        return (cls * len(arrays))(*map(cls.of, arrays))


class _Sequence(ctypes.Structure):
    _fields_ = (
        ("blocks", ctypes.POINTER(ctypes.c_size_t)),  # two numbers for each: the address of its slab, and its index
        ("block_count", ctypes.c_int32),
        ("length", ctypes.c_int32),
        ("rows", ctypes.c_int32),
        ("bidirectional", ctypes.c_int32),
    )

    @classmethod
    def of(cls, cache: KvCache, length: int, rows: int, bidirectional: str = "") -> "_Sequence":
        table = [number for block in cache.blocks for number in (block.slab.address, block.index)]
        return cls(
            (ctypes.c_size_t * len(table))(*table), len(cache.blocks), length, rows, _BIDIRECTIONAL.index(bidirectional)
        )


class _MixerSequence(ctypes.Structure):
    _fields_ = (("snapshot", Tensor), ("rows", ctypes.c_int32))


class _Shared(ctypes.Structure):
    """What a model's graphs share, as operation.c declares it."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("attention", "linear", "rowwise", "mixers", "get_memory", "get_size")),
        ("rows", ctypes.c_int32),
        ("status", ctypes.c_int32),
    )


class _Graph(ctypes.Structure):
    """The user data of one graph's operations."""

    _fields_ = (("shared", ctypes.POINTER(_Shared)), ("weights", Tensor))


@functools.cache
def kernel_library() -> ctypes.CDLL:
    """Our C library, with the types of its results. Ask for any `obstacle` first."""
    functions = library.kernel_library()
    functions.instruction_set_name.restype = ctypes.c_char_p
    functions.matrix_bytes.restype = ctypes.c_size_t
    for kind in ("pool", "attention", "linear", "rowwise", "mixers"):
        getattr(functions, f"{kind}_create").restype = ctypes.c_void_p
    return functions


def obstacle() -> str | None:
    """Why the kernels cannot run here, and what would help, if they cannot."""
    found = library.obstacle(OPERANDS_REVISION)
    if not found and instruction_sets() == [REFERENCE]:
        return "this processor has neither AVX2 nor NEON"
    return found


def instruction_sets() -> list[str]:
    """The sets of kernels that this processor can run, from the best to the reference."""
    names = map(kernel_library().instruction_set_name, itertools.count())
    return [name.decode() for name in itertools.takewhile(bool, names)]


def instruction_set() -> str:
    """The set of kernels that a model uses here."""
    return instruction_sets()[0]


class CpuBackend(Backend):
    """Runs fused graphs. Attention reads each sequence's blocks in place, so no sequence is ever copied or swapped."""

    has_fixed_slots = False

    def __init__(
        self, caches: Sequence[tuple[int, int]], threads: int, recipe: Recipe, states: Sequence[tuple[int, ...]] = ()
    ) -> None:
        """Each of `caches` is a layer's KV heads and head size. `states` are the shapes of a hybrid's."""
        self.state_layout = StateLayout(states) if states else None
        dtype = np.dtype(np.float16 if recipe.is_half else np.float32)
        self.pool = BlockPool([KvSpec(*cache, dtype) for cache in caches for _ in "kv"], uses_huge_pages=True)
        self.skips_padding = recipe.has_linears
        self.instructions = instruction_sets().index(instruction_set())
        self._recipe = recipe
        self._is_portable = True  # whether all graphs so far give the same bits on every processor
        self._identify_numerics()
        self._in_pass: object = None  # keeps alive the memory that the kernel has pointers to

        self._library = kernel_library()
        self._handles: list[tuple[str, ctypes.c_void_p]] = []
        finalizer = weakref.finalize(self, _destroy, self._handles)
        finalizer.atexit = False  # an app's atexit handler may still use the model

        spin = _SPIN_ALONE if recipe.has_linears else _SPIN_BESIDE_XNNPACK
        self.thread_pool = self._create("pool", threads, spin)
        runs_on = (self.thread_pool, self.instructions)
        shapes = integers([size for cache in caches for size in cache])
        self._attention = self._create("attention", *runs_on, recipe.is_half, len(caches), shapes)
        self._linear = self._create("linear", *runs_on)
        self._rowwise = self._create("rowwise", *runs_on)
        mixers = mixer_shapes(states)
        mixer_sizes = integers([size for shape in mixers for size in shape])
        self._mixers = self._create("mixers", *runs_on, len(mixers), mixer_sizes) if mixers else None
        self._shared = _Shared(
            attention=self._attention,
            linear=self._linear,
            rowwise=self._rowwise,
            mixers=self._mixers,
            get_memory=ctypes.cast(c_api.function("GetTensorBufferHostMemory"), ctypes.c_void_p),
            get_size=ctypes.cast(c_api.function("GetTensorBufferPackedSize"), ctypes.c_void_p),
        )

    def register(self, options: Handle, weights: NDArray[np.uint8]) -> object:
        """Adds the kernels to the options of a graph with these packed weights. The result must outlive the graph."""
        user_data = _Graph(ctypes.pointer(self._shared), Tensor.of(weights))
        operations = {
            ATTENTION: self._library.attention_operation,
            LINEAR: self._library.linear_operation,
            ROWWISE: self._library.rowwise_operation,
            MIXER: self._library.mixer_operation,
        }
        for name, operation in operations.items():
            c_api.call("AddCustomOpKernelOption", options, name.encode(), 1, operation, ctypes.byref(user_data))
        return self, user_data, weights

    def tie_to_processor(self) -> None:
        """Notes that a graph leaves something inexact to XNNPACK, so that its KV cache is of no use elsewhere."""
        self._is_portable = False
        self._identify_numerics()

    def run(self, run_graph: Callable[[], None]) -> None:
        """Runs a graph, and raises if one of our operations has failed in it."""
        self._shared.status = 0
        try:
            run_graph()
        finally:
            check(self._shared.status)

    def cos_and_sin(self, angles: NDArray[np.float32]) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        cos, sin = np.empty((2, *angles.shape), np.float32)
        for function, result in ((Function.COSINE, cos), (Function.SINE, sin)):
            operands = [RowwisePlan(function).packed(), result, np.ascontiguousarray(angles), result]
            check(self._library.rowwise_run(self._rowwise, Tensor.array_of(operands)))
        return cos, sin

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
        if contract.LAST_TOKEN_POS in signature.inputs:
            self._library.linear_score_row(self._linear, signature.inputs[contract.LAST_TOKEN_POS].fetch().item())
        self._begin(sequences, window)
        if self._mixers:
            self._begin_mixers(sequences)

    def begin_draft(self, sequence: CachedSequence, window: int | None) -> NDArray[np.intp]:
        self._begin([SequenceRows(*sequence, parents=[-1], positions=[sequence.length])], window)
        return np.arange(min(sequence.length, self.cache_sizes[-1]))

    def use_rows(self, count: int) -> None:
        self._shared.rows = count

    def commit(self, sequence: CachedSequence, shape: Shape, first_row: int, path: Sequence[int]) -> None:
        is_in_place = path[-1] == len(path) - 1  # the pass wrote each row after the cached slots
        if not is_in_place:
            accepted = _Sequence.of(*sequence, rows=len(path))
            check(self._library.attention_commit(self._attention, ctypes.byref(accepted), integers(path)))

    def replay(self, source: Snapshot, target: Snapshot, shape: Shape, rows: Sequence[int]) -> None:
        snapshots = Tensor.of(source.numbers), Tensor.of(target.numbers)
        check(self._library.mixers_replay(self._mixers, *snapshots, len(rows), integers(rows)))

    def _begin_mixers(self, sequences: Sequence[SequenceRows]) -> None:
        trees = [(sequence.snapshot, sequence.parents) for sequence in sequences if sequence.snapshot]
        described = [_MixerSequence(Tensor.of(snapshot.numbers), len(own)) for snapshot, own in trees]
        tables = (_MixerSequence * len(trees))(*described)
        self._in_pass = self._in_pass, trees  # the snapshots must outlast the pass too
        parents = integers([parent for _, own in trees for parent in own])
        check(self._library.mixers_begin(self._mixers, len(tables), tables, parents))

    def _begin(self, sequences: Sequence[SequenceRows], window: int | None) -> None:
        tables = (_Sequence * len(sequences))()
        parents: list[int] = []
        for index, (cache, length, own_parents, *_, bidirectional) in enumerate(sequences):
            cache.reserve(length, length + len(own_parents))
            tables[index] = _Sequence.of(cache, length, len(own_parents), bidirectional)
            parents += own_parents
        self._in_pass = tables, [sequence.cache.blocks[:] for sequence in sequences]
        self._shared.rows = len(parents)
        check(self._library.attention_begin(self._attention, len(tables), tables, integers(parents), window or 0))

    def _identify_numerics(self) -> None:
        depends_on = ai_edge_litert.__version__ if self._is_portable else platform_name()
        self.numerics = storage.short_hash(f"{self._recipe.name} {self._recipe.is_half} {depends_on}")

    def _create(self, kind: str, *arguments: object) -> ctypes.c_void_p:
        handle = ctypes.c_void_p(getattr(self._library, f"{kind}_create")(*arguments))
        if not handle:
            raise AcceleratorError(
                "There is too little memory for the kernels and their threads. Free some, or use fewer threads.",
                accelerator="cpu",
            )
        self._handles.append((kind, handle))
        return handle


def integers(values: Sequence[int]) -> Any:
    return (ctypes.c_int32 * len(values))(*values)


def _destroy(handles: list[tuple[str, ctypes.c_void_p]]) -> None:
    for kind, handle in reversed(handles):
        getattr(kernel_library(), f"{kind}_destroy")(handle)


def check(status: int) -> None:
    """Raises unless a kernel's status is OK."""
    if status:
        raise AcceleratorError(_FAULTS[status], accelerator="cpu")
