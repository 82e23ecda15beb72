"""The paged KV cache: each sequence has a table of blocks, and sequences share the blocks of a common prefix.

A block lives for as long as a table refers to it, so there are no reference counts for an interrupt to spoil.
"""

import contextlib
import copy
import dataclasses
import mmap
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from litert_executor.errors import AcceleratorError

BLOCK_TOKENS = 64  # BLOCK in attention.h
_BLOCK_PADDING = 256  # bytes after a block, which the kernel may read
_SLAB_BYTES = 16 << 20
_HUGE_PAGE = 2 << 20

KvTensors = list[NDArray[Any]]  # each layer's keys and then its values, all [tokens, kv_heads, head_size]


class KvSpec(NamedTuple):
    """The shape and type of one layer's keys, or of its values."""

    kv_heads: int
    head_size: int
    dtype: np.dtype[Any]

    @property
    def block_bytes(self) -> int:
        return BLOCK_TOKENS * self.kv_heads * self.head_size * self.dtype.itemsize


@dataclasses.dataclass(eq=False)
class Block:
    """The keys and values of `BLOCK_TOKENS` tokens in every layer, laid out as attention.h says."""

    slab: "_Slab"
    memory: NDArray[np.uint8]
    address: int
    is_shared: bool = False  # a shared block is copied before it is written


class _Slab:
    """Mapped memory for several blocks. It goes back to the system with the last of them."""

    def __init__(self, block_bytes: int, *, uses_huge_pages: bool) -> None:
        stride = block_bytes + _BLOCK_PADDING
        count = max(_SLAB_BYTES // stride, 1)
        mapping = mmap.mmap(-1, count * stride + 2 * _HUGE_PAGE, access=mmap.ACCESS_COPY)
        memory = np.frombuffer(mapping, np.uint8)
        start = -memory.ctypes.data % _HUGE_PAGE
        if uses_huge_pages and hasattr(mmap, "MADV_HUGEPAGE"):
            with contextlib.suppress(OSError):  # the system has none
                mapping.madvise(mmap.MADV_HUGEPAGE, start, round(count * stride / _HUGE_PAGE) * _HUGE_PAGE)
        self._places = memory[start : start + count * stride].reshape(count, stride)
        self._blocks: weakref.WeakValueDictionary[int, Block] = weakref.WeakValueDictionary()

    def allocate(self) -> Block | None:
        for index, place in enumerate(self._places):
            if index not in self._blocks:
                block = Block(self, place, place.ctypes.data)
                self._blocks[index] = block
                return block
        return None

    @property
    def is_full(self) -> bool:
        return len(self._blocks) == len(self._places)


class BlockPool:
    """Allocates the blocks of one model."""

    def __init__(self, specs: Sequence[KvSpec], *, uses_huge_pages: bool = False) -> None:
        self.specs = specs
        self.block_bytes = sum(spec.block_bytes for spec in specs)
        self._uses_huge_pages = uses_huge_pages
        self._slabs: weakref.WeakSet[_Slab] = weakref.WeakSet()

    def allocate(self) -> Block:
        """A block with arbitrary content."""
        slab = next((slab for slab in self._slabs if not slab.is_full), None) or self._new_slab()
        block = slab.allocate()
        assert block
        return block

    def tensors(self, block: Block) -> KvTensors:
        """Views of a block's keys and values."""
        tensors = []
        offset = 0
        for index, spec in enumerate(self.specs):
            numbers = block.memory[offset : offset + spec.block_bytes].view(spec.dtype)
            is_key = index % 2 == 0
            if is_key:
                tensors.append(numbers.reshape(spec.kv_heads, spec.head_size, BLOCK_TOKENS).transpose(2, 0, 1))
            else:
                tensors.append(numbers.reshape(spec.kv_heads, BLOCK_TOKENS, spec.head_size).transpose(1, 0, 2))
            offset += spec.block_bytes
        return tensors

    def _new_slab(self) -> _Slab:
        try:
            slab = _Slab(self.block_bytes, uses_huge_pages=self._uses_huge_pages)
        except OSError:
            raise AcceleratorError(
                "There is no memory left for the KV cache. Shorten the text, lower prefix_cache_mb, or free some "
                "memory.",
                accelerator="cpu",
            ) from None
        self._slabs.add(slab)
        return slab


class LayerState(Protocol):
    """What the layers of one kind remember of a sequence."""

    def fork(self, length: int) -> Self:
        """The state after the first `length` tokens. Later changes to either leave the other alone."""

    def truncate(self, length: int) -> None:
        """Forgets all but the first `length` tokens."""


class KvCache:
    """One sequence's keys and values in all attention layers. Its `SequenceState` knows how many are valid."""

    def __init__(self, pool: BlockPool) -> None:
        self.pool = pool
        self.blocks: list[Block] = []

    def fork(self, length: int) -> Self:
        twin = copy.copy(self)
        twin.blocks = self.blocks[: blocks_for(length)]
        for block in twin.blocks:
            block.is_shared = True
        return twin

    def truncate(self, length: int) -> None:
        del self.blocks[blocks_for(length) :]

    def reserve(self, begin: int, end: int) -> None:
        """Makes the positions from `begin` to `end` writable, with new blocks and copies of shared ones."""
        for index in range(begin // BLOCK_TOKENS, blocks_for(end)):
            if index == len(self.blocks):
                self.blocks.append(self.pool.allocate())
            elif self.blocks[index].is_shared:
                private = self.pool.allocate()
                if index * BLOCK_TOKENS < begin:
                    private.memory[:] = self.blocks[index].memory
                self.blocks[index] = private

    def read(self, length: int) -> KvTensors:
        """A copy of the first `length` tokens' keys and values."""
        tensors = [np.empty((length, spec.kv_heads, spec.head_size), spec.dtype) for spec in self.pool.specs]
        for begin, block in zip(range(0, length, BLOCK_TOKENS), self.blocks, strict=False):
            for target, source in zip(tensors, self.pool.tensors(block), strict=True):
                target[begin : begin + BLOCK_TOKENS] = source[: length - begin]
        return tensors

    def write(self, begin: int, tensors: KvTensors) -> None:
        """Stores the keys and values of the positions from `begin` on."""
        end = begin + len(tensors[0])
        self.reserve(begin, end)
        for index in range(begin // BLOCK_TOKENS, blocks_for(end)):
            start = index * BLOCK_TOKENS
            first = max(begin, start)
            last = min(end, start + BLOCK_TOKENS)
            for target, source in zip(self.pool.tensors(self.blocks[index]), tensors, strict=True):
                target[first - start : last - start] = source[first - begin : last - begin]


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)
