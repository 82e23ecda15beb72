"""A plain signature's buffers of keys and values, as arrays of slots."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from litert_executor.backends.kv_cache import KvSpec
from litert_executor.backends.litert.buffer import Buffer, stacked

Index = slice | NDArray[np.intp]
# For each axis that a cache may have its slots on, the transposition to [slots, kv_heads, head_size].
_SLOTS_FIRST = {1: (0, 1, 2), 2: (1, 0, 2), 3: (2, 0, 1)}


class KvBuffers:
    """A signature's buffers of each layer's keys and then its values: the cache, or the rows of a pass."""

    def __init__(self, buffers: Sequence[Buffer], slot_axes: Sequence[int]) -> None:
        self.buffers = buffers
        self._orders = [_SLOTS_FIRST[axis] for axis in slot_axes]
        self._stacks = []  # all keys and all values, [slots, kv_heads, head_size, layers], where one view holds them
        for kind in (0, 1):
            stack = stacked(buffers[kind::2])
            if stack is not None and len(set(slot_axes[kind::2])) == 1:
                self._stacks.append(np.moveaxis(stack[:, 0], 0, -1).transpose(*self._orders[kind], 3))

    def specs(self) -> list[KvSpec]:
        return [
            KvSpec(buffer.shape[1 + order[1]], buffer.shape[1 + order[2]], buffer.dtype)
            for buffer, order in zip(self.buffers, self._orders, strict=True)
        ]

    def slots(self, index: int) -> int:
        """How many slots one buffer has."""
        return self.buffers[index].shape[1 + self._orders[index][0]]

    def read(self, index: int, slots: Index) -> NDArray[Any]:
        """A copy of these slots of one buffer, [slots, kv_heads, head_size]."""
        with self.buffers[index].reading() as array:
            return array[0].transpose(self._orders[index])[slots].copy(order="K")

    def write(self, index: int, slots: Index, rows: NDArray[Any]) -> None:
        self.write_runs(index, [(slots, rows)])

    def write_runs(self, index: int, runs: Sequence[tuple[Index, NDArray[Any]]]) -> None:
        """Writes several runs of rows to their slots, and locks a device's buffer only once."""
        with self.buffers[index].editing() as array:
            by_slot = array[0].transpose(self._orders[index])
            for slots, rows in runs:
                by_slot[slots] = rows

    def copy_from(self, source: "KvBuffers", source_slots: Index, slots: Index, indices: Sequence[int]) -> None:
        """Copies the buffers at `indices`, all at once if it can: a small copy's cost is mostly numpy's overhead."""
        if len(self._stacks) == len(source._stacks) == 2 and len(indices) == len(self.buffers):
            for target_stack, source_stack in zip(self._stacks, source._stacks, strict=True):
                target_stack[slots] = source_stack[source_slots]
        else:
            for index in indices:
                self.write(index, slots, source.read(index, source_slots))


def as_index(indices: NDArray[np.intp]) -> Index:
    """A slice if the indices are consecutive, since numpy copies through one much faster."""
    if len(indices) and (np.diff(indices) == 1).all():
        return slice(indices[0], indices[-1] + 1)
    return indices
