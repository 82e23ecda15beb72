"""A copy of an executor's cache entries, in blocks that snapshots share."""

import dataclasses
import itertools
import math
import mmap
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

BLOCK_TOKENS = 128
Entries = list[NDArray[Any]]  # each layer's keys and then its values, all [tokens, kv_heads, head_size]


class Block:
    """The entries of up to `BLOCK_TOKENS` tokens, written once.

    Its memory is mapped, so that it goes back to the system with the last reference, whatever the app's allocator does.
    """

    def __init__(self, like: Entries, length: int) -> None:
        """`like` has the shapes and types, for any number of tokens."""
        sizes = [length * token_bytes([part]) for part in like]
        self.length, self.size = length, sum(sizes)
        memory = mmap.mmap(-1, self.size, access=mmap.ACCESS_COPY)
        self.entries: Entries = [
            np.ndarray((length, *part.shape[1:]), part.dtype, memory, offset)
            for part, offset in zip(like, itertools.accumulate([0, *sizes]), strict=False)
        ]


@dataclasses.dataclass(frozen=True)
class Snapshot:
    tokens: list[int]
    blocks: Sequence[Block]  # all but the last are full, and that one may go beyond the tokens
    in_whole_chunks: int  # as the executor had them
    hidden_state: NDArray[np.float32] | None

    @classmethod
    def of(cls, tokens: list[int], entries: Entries, like: Entries, in_whole_chunks: int) -> Self:
        """Copies `entries` into blocks with the types of `like`."""
        blocks = [Block(like, min(BLOCK_TOKENS, len(tokens) - at)) for at in range(0, len(tokens), BLOCK_TOKENS)]
        for index, block in enumerate(blocks):
            for target, source in zip(block.entries, entries, strict=True):
                target[...] = source[index * BLOCK_TOKENS :][: block.length]
        return cls(tokens, blocks, in_whole_chunks, None)

    def entries(self) -> Entries:
        parts = zip(*(block.entries for block in self.blocks), strict=True)
        return [np.concatenate(part)[: len(self.tokens)] for part in parts]

    def cut(self, length: int) -> "Snapshot":
        if length >= len(self.tokens):
            return self
        return Snapshot(self.tokens[:length], self.blocks[: -(-length // BLOCK_TOKENS)], self.in_whole_chunks, None)


def token_bytes(entries: Entries) -> int:
    return sum(math.prod(part.shape[1:]) * part.itemsize for part in entries)


def shared_length(first: list[int], second: list[int]) -> int:
    """The length of the common prefix."""
    at, end = 0, min(len(first), len(second))
    while at < end and first[at : at + 64] == second[at : at + 64]:  # far quicker than token by token
        at += 64
    return next((index for index in range(at, end) if first[index] != second[index]), end)
