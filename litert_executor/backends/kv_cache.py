"""The paged KV cache: each sequence has a table of blocks, and sequences share the blocks of a common prefix.

A block lives for as long as a table refers to it, so there are no reference counts for an interrupt to spoil.
"""

import copy
import dataclasses
import functools
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from litert_executor.backends.pages import new_pages
from litert_executor.errors import AcceleratorError

# attention.h has these three too, and says how a slab is laid out.
BLOCK_TOKENS = 64
SLAB_BLOCKS = 4
_SLAB_PADDING = 256  # bytes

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
    """The keys and values of `BLOCK_TOKENS` tokens, in every layer."""

    slab: "Slab"
    index: int  # within the slab
    is_shared: bool = False  # a shared block is copied before it is written

    @property
    def nbytes(self) -> int:
        return self.slab.block_bytes

    def tensors(self) -> KvTensors:
        """Views of its keys and values."""
        return [tensor[self.index] for tensor in self.slab.tensors]


class Slab:
    """Mapped memory for a few blocks. It goes back to the system with the last of them."""

    def __init__(self, specs: Sequence[KvSpec], *, uses_huge_pages: bool) -> None:
        self._specs = specs
        self.block_bytes = sum(spec.block_bytes for spec in specs)
        size = SLAB_BLOCKS * self.block_bytes + _SLAB_PADDING
        self.memory = map_pages(size, uses_huge_pages=uses_huge_pages)
        self.address: int = self.memory.ctypes.data
        self.blocks: weakref.WeakValueDictionary[int, Block] = weakref.WeakValueDictionary()  # in use, by index

    @functools.cached_property
    def tensors(self) -> KvTensors:
        """Views of each layer's keys and then its values, [blocks, tokens, kv_heads, head_size]."""
        tensors = []
        offset = 0
        for index, spec in enumerate(self._specs):
            size = SLAB_BLOCKS * spec.block_bytes
            numbers = self.memory[offset : offset + size].view(spec.dtype)
            is_key = index % 2 == 0
            if is_key:
                tensors.append(numbers.reshape(spec.kv_heads, SLAB_BLOCKS, spec.head_size, -1).transpose(1, 3, 0, 2))
            else:
                tensors.append(numbers.reshape(spec.kv_heads, SLAB_BLOCKS, -1, spec.head_size).transpose(1, 2, 0, 3))
            offset += size
        return tensors


class BlockPool:
    """Allocates the blocks of one model."""

    def __init__(self, specs: Sequence[KvSpec], *, uses_huge_pages: bool = False) -> None:
        self.specs = specs
        self.block_bytes = sum(spec.block_bytes for spec in specs)
        self._uses_huge_pages = uses_huge_pages
        self._slabs: weakref.WeakSet[Slab] = weakref.WeakSet()

    def allocate(self) -> Block:
        """A block with arbitrary content."""
        slab = next((slab for slab in self._slabs if len(slab.blocks) < SLAB_BLOCKS), None)
        if slab is None:
            slab = Slab(self.specs, uses_huge_pages=self._uses_huge_pages)
            self._slabs.add(slab)
        block = Block(slab, min(index for index in range(SLAB_BLOCKS) if index not in slab.blocks))
        slab.blocks[block.index] = block
        return block


class Part(Protocol):
    """A piece of a sequence's memory, which other sequences may share."""

    @property
    def nbytes(self) -> int: ...


class LayerState(Protocol):
    """What the layers of one kind remember of a sequence."""

    def restorable(self, length: int, step: int = 1) -> int:
        """The most tokens, up to `length` and a multiple of `step`, that it can be cut back to."""

    def parts(self) -> Sequence[tuple[int, Part]]:
        """Its blocks or snapshots, each with the length to which the sequence must be cut to free it."""

    def fork(self, length: int) -> Self:
        """The state after the first `length` tokens. Later changes to either leave the other alone."""

    def truncate(self, length: int) -> None:
        """Forgets all but the first `length` tokens."""


class KvCache:
    """One sequence's keys and values in all attention layers. Its `SequenceState` knows how many are valid."""

    def __init__(self, pool: BlockPool) -> None:
        self.pool = pool
        self.blocks: list[Block] = []

    def restorable(self, length: int, step: int = 1) -> int:
        return length - length % step

    def parts(self) -> list[tuple[int, Block]]:
        return [(index * BLOCK_TOKENS, block) for index, block in enumerate(self.blocks)]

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
                    for target, source in zip(private.tensors(), self.blocks[index].tensors(), strict=True):
                        target[...] = source
                self.blocks[index] = private

    def read(self, length: int) -> KvTensors:
        """A copy of the first `length` tokens' keys and values."""
        tensors = [np.empty((length, spec.kv_heads, spec.head_size), spec.dtype) for spec in self.pool.specs]
        for begin, block in zip(range(0, length, BLOCK_TOKENS), self.blocks, strict=False):
            for target, source in zip(tensors, block.tensors(), strict=True):
                target[begin : begin + BLOCK_TOKENS] = source[: length - begin]
        return tensors

    def write(self, begin: int, tensors: KvTensors) -> None:
        """Stores the keys and values of the positions from `begin` on."""
        self.write_some(begin, dict(enumerate(tensors)))

    def write_some(self, begin: int, tensors: Mapping[int, NDArray[Any]]) -> None:
        """As `write`, for the tensors with these indices."""
        end = begin + max(map(len, tensors.values()))
        self.reserve(begin, end)
        for position, views in self.runs(begin, end):
            for index, source in tensors.items():
                views[index][...] = source[position - begin :][: len(views[index])]

    def runs(self, begin: int, end: int) -> Iterator[tuple[int, KvTensors]]:
        """Views of the positions from `begin` to `end`, a block at a time, each with its first position."""
        while begin < end:
            block, offset = divmod(begin, BLOCK_TOKENS)
            count = min(BLOCK_TOKENS - offset, end - begin)
            yield begin, [tensor[offset : offset + count] for tensor in self.blocks[block].tensors()]
            begin += count


class DraftCache(KvCache):
    """One sequence's keys and values in an imported drafter. A chained drafter's features are the last tensor."""

    def features(self, position: int) -> NDArray[np.float32]:
        block, offset = divmod(position, BLOCK_TOKENS)
        return self.blocks[block].tensors()[-1][offset, 0].copy()


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


def map_pages(size: int, *, uses_huge_pages: bool) -> NDArray[np.uint8]:
    """Zeroed memory for what a sequence remembers."""
    try:
        return new_pages(size, uses_huge_pages=uses_huge_pages)
    except OSError:
        raise AcceleratorError(
            "There is no memory left for the KV cache. Shorten the text, lower prefix_cache_mb, or free some memory.",
            accelerator="cpu",
        ) from None
