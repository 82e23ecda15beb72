"""The back end of plain graphs, whose KV cache is a fixed number of slots.

Sequences share the slots, and the mask keeps them apart. A sequence stays in its slots until they are needed, and is
then swapped out to blocks in the host's memory.
"""

import math
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from litert_executor.backends.interface import Backend, CachedSequence, SequenceRows
from litert_executor.backends.kv_cache import BLOCK_TOKENS, BlockPool, KvCache, KvTensors
from litert_executor.backends.litert import states
from litert_executor.backends.litert.graph import Bindable, Signature, place_chain
from litert_executor.backends.litert.kv_buffers import KvBuffers, as_index
from litert_executor.backends.litert.windows import SlidingWindows
from litert_executor.backends.recurrent import Snapshot, StateLayout
from litert_executor.bundle import contract
from litert_executor.bundle.contract import MASKED, Role, Shape

_PASSES_BEFORE_SHRINKING = 8  # so that a short and a long sequence that take turns are not swapped at each one


class SlotCache(KvCache):
    """A KV cache whose tokens lie in the graphs' slots, in its blocks, or in both.

    Its blocks are written only for a fork, a save or a swap. Until then they take addresses but no memory.
    The exception is the layers of `SlidingWindows`, which are written at once.
    """

    def __init__(self, backend: "PlainBackend") -> None:
        super().__init__(backend.pool)
        self._backend = weakref.proxy(backend)  # so that no stream keeps a closed model's buffers
        self._windows = backend.windows
        self.slots: NDArray[np.intp] | None = None  # of each position; None while it is swapped out
        self._in_blocks = 0  # how many leading tokens the blocks hold

    def fork(self, length: int) -> Self:
        self.flush(length)
        twin = super().fork(length)
        twin.truncate(length)
        self._backend.track(twin)
        return twin

    def truncate(self, length: int) -> None:
        self._in_blocks = min(self._in_blocks, length)
        if self.slots is not None:
            self.slots = self.slots[:length]
        if self._windows:
            self._windows.truncate(self, length)
        super().truncate(length)

    def read(self, length: int) -> KvTensors:
        self.flush(length)
        return super().read(length)

    def write(self, begin: int, tensors: KvTensors) -> None:
        super().write(begin, tensors)
        self._in_blocks = begin + len(tensors[0])

    def flush(self, length: int) -> None:
        """Makes the blocks hold the first `length` tokens, a block at a time so that memory does not peak."""
        while self.slots is not None and self._in_blocks < length:
            begin = self._in_blocks
            end = min(begin - begin % BLOCK_TOKENS + BLOCK_TOKENS, length)
            slots = as_index(self.slots[begin:end])
            buffers = self._backend.buffers
            self.write_some(begin, {index: buffers.read(index, slots) for index in self._backend.whole_indices})
            self._in_blocks = end

    def swap_out(self) -> None:
        if self.slots is not None:
            self.flush(len(self.slots))
            self.slots = None


class PlainBackend(Backend):
    """For graphs in the NPU layout, which read the cache through a mask and return their rows' keys and values.

    A pass pays for every slot, so of the graphs' cache sizes it uses the smallest that holds the active sequences.
    """

    def bind(self, graph: Bindable, names: Mapping[Shape, str]) -> dict[Shape, Signature]:
        decode_shape = Shape(Role.DECODE, 1, max(shape.slots for shape in names))
        parts = contract.cache_parts(graph.input_shapes(names[decode_shape]))
        cache_ports = [contract.cache_name(*part) for part in parts]
        row_ports = [contract.slice_name(*part) for part in parts]
        groups = [cache_ports[::2], cache_ports[1::2], row_ports[::2], row_ports[1::2]]
        signatures = {shape: graph.bind(name, groups) for shape, name in names.items()}

        decode = signatures[decode_shape]
        axes = [
            contract.slot_axis(decode.inputs[cache_port].shape, decode.outputs[row_port].shape) or 0
            for cache_port, row_port in zip(cache_ports, row_ports, strict=True)
        ]
        self._bind_caches(signatures, axes)
        self._rows = {
            shape: KvBuffers([signature.outputs[port] for port in row_ports], axes)
            for shape, signature in signatures.items()
        }
        self._signatures = signatures
        state_shapes = [buffer.shape for buffer in contract.states_among(decode.inputs)]
        if state_shapes:
            self.state_layout = StateLayout(state_shapes)
            self.takes_batches = False  # the graphs have inputs for one sequence's states
        return signatures

    def _bind_caches(self, signatures: Mapping[Shape, Signature], slot_axes: Sequence[int]) -> None:
        self.caches = {
            shape: KvBuffers(contract.caches_among(signature.inputs), slot_axes)
            for shape, signature in signatures.items()
        }
        self.cache_sizes = tuple(sorted(shape.slots for shape in signatures if shape.role is Role.DECODE))
        self._size = self.cache_sizes[0]
        largest = self.caches[Shape(Role.DECODE, 1, self.cache_sizes[-1])]
        indices = range(len(largest.buffers))
        sliding = [index for index in indices if largest.slots(index) < self.cache_sizes[-1]]
        self.windows = SlidingWindows(sliding, largest.slots(sliding[0])) if sliding else None
        self.whole_indices = [index for index in indices if index not in sliding]  # these have a slot for every token
        self._caches_by_name = {signature.name: self.caches[shape] for shape, signature in signatures.items()}
        self._is_alone = True  # whether at most one sequence is active
        self._oversized_passes = 0  # consecutive ones, for which only idle sequences needed this size
        self.pool = BlockPool(self.buffers.specs())
        # Every cache that may have slots, in the order that they came in, and whether it is active now.
        self._is_active: weakref.WeakKeyDictionary[SlotCache, bool] = weakref.WeakKeyDictionary()

    @property
    def buffers(self) -> KvBuffers:
        """The slots of the cache size in use."""
        return self.caches[Shape(Role.DECODE, 1, self._size)]

    def new_cache(self) -> SlotCache:
        return SlotCache(self)

    def track(self, cache: SlotCache) -> None:
        self._is_active[cache] = False

    def cache_size(self, length: int) -> int:
        return self._size

    def holds_windows(self, lengths: Sequence[int], window: int) -> bool:
        return not self.windows or sum(min(length, window) for length in lengths) <= self.windows.max_slots

    def is_repeatable(self, sequence: CachedSequence) -> bool:
        return self._size == self.smallest_size(sequence.length) and _is_in_order(_slot_cache(sequence.cache))

    def activate(self, sequences: Sequence[CachedSequence], *, is_repeatable: bool) -> None:
        active = {_slot_cache(cache): length for cache, length in sequences}
        for cache in self._resident():
            self._is_active[cache] = False
            if is_repeatable and not (cache in active and _is_in_order(cache)):
                cache.swap_out()
        for cache, length in active.items():
            cache.truncate(length)  # an interrupt may have left it longer
            if cache.slots is None:
                self._is_active.pop(cache, None)  # it goes to the end of the queue
            self._is_active[cache] = True

        full_blocks = [block for cache, length in active.items() for block in cache.blocks[: length // BLOCK_TOKENS]]
        shared_tokens = BLOCK_TOKENS * (len(full_blocks) - len(set(full_blocks)))
        tokens = sum(active.values())
        in_windows = min(tokens, self.windows.max_slots) if self.windows else 0  # they share no slots
        size = self.smallest_size(max(tokens - shared_tokens, in_windows))
        self._is_alone = len(active) <= 1
        swaps_others_out = size < self._size and any(not self._is_active[cache] for cache in self._beyond(size))
        self._oversized_passes = self._oversized_passes + 1 if swaps_others_out else 0
        if not 0 < self._oversized_passes < _PASSES_BEFORE_SHRINKING:
            self._resize(size)
        for cache, length in active.items():
            if cache.slots is None or len(cache.slots) < length:
                self._swap_in(cache, length)

    def begin_pass(self, signature: Signature, sequences: Sequence[SequenceRows], window: int | None) -> None:
        slots = [_slots_of(sequence.cache) for sequence in sequences]
        with signature.inputs[contract.MASK].editing() as mask:
            fill_mask(mask[0, 0], sequences, slots)
        if window is not None:
            if self.windows:
                cached = [CachedSequence(sequence.cache, sequence.length) for sequence in sequences]
                slots = self.windows.load(self._caches_by_name[signature.name], cached, window, is_alone=self._is_alone)
            with signature.inputs[contract.LOCAL_MASK].editing() as mask:
                fill_mask(mask[0, 0], sequences, slots, window)
        if self.state_layout:
            (sequence,) = sequences
            assert sequence.snapshot
            states.write_states(self.state_layout, sequence.snapshot, signature)

    def commit(self, sequence: CachedSequence, shape: Shape, first_row: int, path: Sequence[int]) -> None:
        cache = _slot_cache(sequence.cache)
        cache.reserve(sequence.length, sequence.length + len(path))
        slots = self._allocate(len(path))
        rows = first_row + np.array(path)
        self._write_rows(shape, rows, slots)
        if self.windows:
            sliding = {index: self._rows[shape].read(index, as_index(rows)) for index in self.windows.indices}
            cache.write_some(sequence.length, sliding)
        cache.slots = np.concatenate([_slots_of(cache), slots])

    def replay(self, source: Snapshot, target: Snapshot, shape: Shape, rows: Sequence[int]) -> None:
        assert self.state_layout
        states.replay(self.state_layout, source, target, self._signatures[shape], rows)

    def begin_draft(self, sequence: CachedSequence, window: int | None) -> NDArray[np.intp]:
        return _slots_of(sequence.cache)

    def window_slots(self, sequence: CachedSequence, window: int) -> NDArray[np.intp] | None:
        if not self.windows:
            return None
        window = min(window, self.buffers.slots(self.windows.indices[0]))
        return self.windows.load(self.buffers, [sequence], window, is_alone=self._is_alone)[0]

    def pass_rows(self, shape: Shape, index: int, count: int) -> NDArray[Any]:
        """The keys or values of the first rows of a signature's last pass, in the buffer at `index`."""
        return self._rows[shape].read(index, slice(count))

    def _write_rows(self, shape: Shape, rows: NDArray[np.intp], slots: NDArray[np.intp]) -> None:
        self.buffers.copy_from(self._rows[shape], as_index(rows), as_index(slots), self.whole_indices)

    def _resident(self) -> list[SlotCache]:
        return [cache for cache in self._is_active if cache.slots is not None]

    def _beyond(self, size: int) -> list[SlotCache]:
        """The caches that have slots which this size lacks."""
        return [cache for cache in self._resident() if _slots_of(cache).max(initial=-1) >= size]

    def _allocate(self, count: int) -> NDArray[np.intp]:
        """The first free slots. It swaps idle sequences out before it turns to a larger cache."""
        while True:
            resident = self._resident()
            is_free = np.ones(self._size, bool)
            for cache in resident:
                is_free[cache.slots] = False
            free = np.flatnonzero(is_free)
            if len(free) >= count:
                return free[:count]
            idle = [cache for cache in resident if not self._is_active[cache]]
            if idle:
                idle[0].swap_out()
            else:
                assert self._size < self.cache_sizes[-1], "the scheduler admits only sequences that fit together"
                self._resize(self.smallest_size(self._size + count - len(free)))

    def _resize(self, size: int) -> None:
        if size == self._size:
            return
        for cache in self._beyond(size):
            cache.swap_out()
        end = max((_slots_of(cache).max(initial=-1) + 1 for cache in self._resident()), default=0)
        old = self.buffers
        self.caches[Shape(Role.DECODE, 1, size)].copy_from(old, slice(end), slice(end), self.whole_indices)
        if self.windows:
            self.windows.clear()
        self._size = size
        for buffer in old.buffers:
            buffer.clear()  # frees its pages

    def _swap_in(self, cache: SlotCache, length: int) -> None:
        """Shares the slots of a prefix that is resident already, and copies the rest from the cache's blocks."""
        prefixes = [_slots_of(other)[: min(_shared_tokens(cache, other), length)] for other in self._resident()]
        cache.slots = max(prefixes, key=len, default=np.zeros(0, np.intp))
        position = len(cache.slots)
        slots = np.concatenate([cache.slots, self._allocate(length - position)])
        while position < length:
            block, offset = divmod(position, BLOCK_TOKENS)
            targets = slots[position : (block + 1) * BLOCK_TOKENS]
            tensors = cache.blocks[block].tensors()
            for index in self.whole_indices:
                self.buffers.write(index, as_index(targets), tensors[index][offset : offset + len(targets)])
            position += len(targets)
        cache.slots = slots


class InPlaceBackend(PlainBackend):
    """For graphs in LiteRT-LM's CPU/GPU layout, which write a chain's rows straight into the slots of its positions.

    So only one sequence is in the slots at a time.
    """

    takes_trees = False
    takes_batches = False

    def __init__(self, slot_axes: Sequence[int]) -> None:
        self._slot_axes = slot_axes
        self._pass_start = 0  # the slot of the last pass's first row

    def bind(self, graph: Bindable, names: Mapping[Shape, str]) -> dict[Shape, Signature]:
        signatures = {shape: graph.bind(name) for shape, name in names.items()}
        self._bind_caches(signatures, self._slot_axes)
        return signatures

    def max_cached(self, shape: Shape) -> int:
        return shape.slots - shape.rows

    def activate(self, sequences: Sequence[CachedSequence], *, is_repeatable: bool) -> None:
        super().activate(sequences, is_repeatable=True)

    def begin_pass(self, signature: Signature, sequences: Sequence[SequenceRows], window: int | None) -> None:
        (sequence,) = sequences
        self._pass_start = sequence.length
        rows = math.prod(signature.inputs[contract.INPUT_POS].shape)
        place_chain(signature.inputs, sequence.length, rows, window)

    def pass_rows(self, shape: Shape, index: int, count: int) -> NDArray[Any]:
        return self.caches[shape].read(index, slice(self._pass_start, self._pass_start + count))

    def _write_rows(self, shape: Shape, rows: NDArray[np.intp], slots: NDArray[np.intp]) -> None:
        """They are in place. The next pass overwrites the rows that were rejected."""


def fill_mask(
    mask: NDArray[np.float32],
    sequences: Sequence[SequenceRows],
    latest_slots: Sequence[NDArray[np.intp]],
    window: int | None = None,
) -> None:
    """Lets each row see its sequence's slots, its ancestors and itself. `mask` is [width, slots + width].

    `latest_slots` are those of each sequence's tokens, or at least of its last `window`. With a `window`, a row sees
    only that many positions before its own. No other row sees a row of padding.
    """
    width = mask.shape[0]
    slots = mask.shape[1] - width
    mask[...] = MASKED
    first_row = 0
    for (_, length, parents, positions, _, bidirectional), own_slots in zip(sequences, latest_slots, strict=True):
        end_row = first_row + len(parents)
        among_rows = mask[first_row:end_row, slots + first_row : slots + end_row]
        for row, parent in enumerate(parents):
            if row:
                among_rows[row] = among_rows[parent]
            among_rows[row, row] = 0.0
        if bidirectional == "all" or (bidirectional and window is not None):
            among_rows[...] = 0.0
        if window is None:
            mask[first_row:end_row, as_index(own_slots)] = 0.0
        else:
            first_position = length - len(own_slots)
            for row, position in enumerate(positions, first_row):
                mask[row, own_slots[max(position - window - first_position, 0) :]] = 0.0
            among_rows[np.subtract.outer(positions, positions) > window] = MASKED
        first_row = end_row

    # Padding is given ordinary work, so that its activations stay in the range that a quantized graph expects.
    padding = np.arange(first_row, width)
    mask[first_row:, as_index(own_slots)] = 0.0
    mask[padding, slots + padding] = 0.0


def _slot_cache(cache: KvCache) -> SlotCache:
    assert isinstance(cache, SlotCache)
    return cache


def _slots_of(cache: KvCache) -> NDArray[np.intp]:
    slots = _slot_cache(cache).slots
    assert slots is not None, "the sequence was activated"
    return slots


def _is_in_order(cache: SlotCache) -> bool:
    """Whether each token lies in the slot of its position."""
    return cache.slots is not None and np.array_equal(cache.slots, np.arange(len(cache.slots)))


def _shared_tokens(first: KvCache, second: KvCache) -> int:
    """The tokens in the leading blocks that both caches have."""
    count = 0
    for one, other in zip(first.blocks, second.blocks, strict=False):
        if one is not other:
            break
        count += BLOCK_TOKENS
    return count
