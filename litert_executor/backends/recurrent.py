"""What a hybrid's convolutions and recurrences remember of a sequence.

That state has a fixed size, and cannot be cut back. So a sequence keeps a few earlier snapshots of it as checkpoints.
To shorten the sequence is to return to one of those, and to prefill the tokens after it again.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from litert_executor.backends.kv_cache import BLOCK_TOKENS, map_pages

MAX_CHECKPOINTS = 32
BRANCHES = 2  # the checkpoints that matter most: near a prompt's end, and at the end of a shared prefix
_DEFAULT_CHECKPOINT_BYTES = 128_000_000  # of a sequence that no prefix cache sets a limit for
# Templates write a past turn a little otherwise than its prompt ended, as Qwen's does without its "<think>". So the
# next prompt differs from this one within its last few tokens.
_PROMPT_MARGIN = 8


@dataclasses.dataclass(eq=False)
class Snapshot:
    """All windows and recurrences after `length` tokens, one after another in the order of their numbers."""

    numbers: NDArray[np.float32]
    length: int
    is_shared: bool = False  # a shared snapshot is never written

    @property
    def nbytes(self) -> int:
        return self.numbers.nbytes


class StateLayout:
    """The shapes of a model's states, and their places in a snapshot."""

    def __init__(self, shapes: Sequence[tuple[int, ...]]) -> None:
        self.shapes = shapes
        self._ends = list(itertools.accumulate(map(math.prod, shapes)))
        self.snapshot_bytes = 4 * self._ends[-1]
        self.start = self.allocate(0)  # zeros, which take no memory until they are written
        self.start.is_shared = True

    def allocate(self, length: int) -> Snapshot:
        return Snapshot(map_pages(self.snapshot_bytes, uses_huge_pages=True).view(np.float32), length)

    def tensors(self, snapshot: Snapshot) -> list[NDArray[np.float32]]:
        """Views of each state."""
        parts = np.split(snapshot.numbers, self._ends[:-1])
        return [part.reshape(shape) for part, shape in zip(parts, self.shapes, strict=True)]


class _Branches(NamedTuple):
    """The lengths at which a later text is likeliest to differ, the likelier first. 0 stands for none."""

    prompt_end: int = 0
    shared_prefix: int = 0


# Writes to the second snapshot what the first becomes after so many of the accepted rows. The two may be one.
Replay = Callable[[Snapshot, Snapshot, int], None]


class RecurrentState:
    """One sequence's snapshots, by rising length. The last is its present state, and the others are checkpoints."""

    def __init__(self, layout: StateLayout) -> None:
        self.layout = layout
        self.snapshots: list[Snapshot] = []
        self._max_checkpoints = min(_DEFAULT_CHECKPOINT_BYTES // layout.snapshot_bytes, MAX_CHECKPOINTS)
        self._branches = _Branches()

    @property
    def present(self) -> Snapshot:
        return self.snapshots[-1] if self.snapshots else self.layout.start

    def restorable(self, length: int, step: int = 1) -> int:
        lengths = (snapshot.length for snapshot in self.snapshots)
        return max((own for own in lengths if own <= length and own % step == 0), default=0)

    def fork(self, length: int) -> Self:
        twin = type(self)(self.layout)
        twin.snapshots = [snapshot for snapshot in self.snapshots if snapshot.length <= length]
        twin._branches = self._branches
        for snapshot in twin.snapshots:
            snapshot.is_shared = True
        return twin

    def truncate(self, length: int) -> None:
        while self.present.length > length:
            self.snapshots.pop()

    def parts(self) -> list[tuple[int, Snapshot]]:
        return [(snapshot.length - 1, snapshot) for snapshot in self.snapshots]

    def expect_prompt(self, length: int, shared: int) -> None:
        """Plans checkpoints for a prompt, whose first `shared` tokens an earlier text also had."""
        self._branches = _Branches(length - _PROMPT_MARGIN, shared)

    def limit_checkpoints(self, count: int) -> None:
        self._max_checkpoints = count
        self.thin(count)

    def for_next_turn(self) -> list[Snapshot]:
        """The snapshots to save: the checkpoint near the end of the latest prompt, and the present state."""
        prompt_end = self.restorable(self._branches.prompt_end)
        return [one for one in self.snapshots if one is self.present or one.length == prompt_end]

    def restore(self, saved: Mapping[int, NDArray[np.float32]]) -> None:
        """Takes back what `for_next_turn` gave, by rising length."""
        self._branches = _Branches(prompt_end=min(saved, default=0))
        for length, numbers in saved.items():
            self.snapshots.append(self.layout.allocate(length))
            self.present.numbers[...] = numbers

    def advance(self, count: int, replay: Replay) -> None:
        """Takes in `count` accepted rows. Each snapshot is replayed from the present one, so all round alike."""
        source = self.present
        end = source.length + count
        within = [length for length in self._branches[: self._max_checkpoints] if source.length < length < end]
        checkpoints = [self.layout.allocate(length) for length in sorted(set(within))]
        for checkpoint in checkpoints:
            replay(source, checkpoint, checkpoint.length - source.length)

        is_due = source.length in self._branches or source.length // BLOCK_TOKENS < end // BLOCK_TOKENS
        is_kept = is_due and self._max_checkpoints > 0
        target = self.layout.allocate(end) if is_kept or source.is_shared else source
        if not is_kept and self.snapshots:
            self.snapshots.pop()  # first, so that an interrupt leaves no snapshot that is half written
        replay(source, target, count)
        target.length = end
        self.snapshots += [*checkpoints, target]
        self.thin(self._max_checkpoints)

    def thin(self, count: int) -> list[Snapshot]:
        """Drops the checkpoints whose loss costs least, until `count` are left. Returns those that it dropped."""
        dropped = []
        while len(self.snapshots) > count + 1:
            losses = list(self._losses())
            dropped.append(self.snapshots.pop(losses.index(min(losses))))
        return dropped

    def _losses(self) -> Iterable[tuple[int, float]]:
        """For each checkpoint, its priority as a branch, and the gap that it would leave.

        A text is cut near its end more often than far from it, so an earlier gap counts for less.
        """
        lengths = [0, *(snapshot.length for snapshot in self.snapshots)]
        for before, length, after in zip(lengths, lengths[1:], lengths[2:], strict=False):
            priority = BRANCHES - self._branches.index(length) if length in self._branches else 0
            yield priority, (after - before) / (lengths[-1] - length + BLOCK_TOKENS)
