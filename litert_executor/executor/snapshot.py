"""A copy of what an executor has cached."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """Nothing writes to it, so it may be shared."""

    tokens: list[int]
    rows: list[NDArray[Any]]  # each layer's keys and then its values, all shaped [tokens, kv_heads, head_size]
    in_whole_chunks: int
    activations: NDArray[np.float32] | None

    def cut(self, length: int) -> "Snapshot":
        return Snapshot(self.tokens[:length], [part[:length] for part in self.rows], self.in_whole_chunks, None)


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (one, other) in pairs if one != other), min(len(first), len(second)))
