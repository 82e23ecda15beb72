"""The one interface between the executor and a back end: how the rows of a pass meet the KV cache."""

import abc
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from litert_executor.backends.kv_cache import BlockPool, KvCache
from litert_executor.backends.litert.graph import Bindable, Signature
from litert_executor.backends.recurrent import Snapshot, StateLayout
from litert_executor.bundle.contract import Shape


class CachedSequence(NamedTuple):
    cache: KvCache
    length: int  # of the tokens in the cache


class SequenceRows(NamedTuple):
    """One sequence's tree in a pass. Its rows follow those of the sequence before it."""

    cache: KvCache
    length: int  # of the tokens in the cache
    parents: Sequence[int]  # within the tree
    positions: Sequence[int]
    snapshot: Snapshot | None = None  # a hybrid's state after those tokens
    bidirectional: str = ""  # the layers in which the rows of a chain all see each other: "sliding" or "all"


class Backend(abc.ABC):
    """Holds the KV caches of a model's sequences, and shows them to its graphs. Use it from one thread at a time."""

    # Identifies the kernels' numerics, if a position's logits are the same bits in every pass.
    numerics: str | None = None
    skips_padding = False  # whether a pass costs only for the rows in use
    takes_trees = True  # or only one chain a pass
    takes_batches = True  # or only one sequence a pass
    has_fixed_slots = True  # whether the graphs' slots limit the tokens of all running sequences together

    # These are known after `bind`.
    pool: BlockPool
    cache_sizes: tuple[int, ...]  # of the graphs
    state_layout: StateLayout | None = None  # of a hybrid

    @property
    def is_batch_invariant(self) -> bool:
        """Whether a row's logits are independent of the shape of its pass, and of the other rows."""
        return self.numerics is not None

    @abc.abstractmethod
    def bind(self, graph: Bindable, names: Mapping[Shape, str]) -> dict[Shape, Signature]:
        """Binds these signatures of the main model."""

    @abc.abstractmethod
    def new_cache(self) -> KvCache:
        """An empty cache for one sequence."""

    @abc.abstractmethod
    def activate(self, sequences: Sequence[CachedSequence], *, is_repeatable: bool) -> None:
        """Makes these the sequences that passes and drafter steps may use.

        A lone sequence that `is_repeatable` is laid out as it would be in a fresh model.
        """

    @abc.abstractmethod
    def begin_pass(self, signature: Signature, sequences: Sequence[SequenceRows], window: int | None) -> None:
        """Describes the next run of a main signature. In sliding layers, a row sees `window` positions before it."""

    @abc.abstractmethod
    def commit(self, sequence: CachedSequence, shape: Shape, first_row: int, path: Sequence[int]) -> None:
        """Appends a path of the sequence's tree, which began at `first_row` of the last pass."""

    @abc.abstractmethod
    def replay(self, source: Snapshot, target: Snapshot, shape: Shape, rows: Sequence[int]) -> None:
        """Writes to `target` what a hybrid's state `source` becomes after these rows of the last pass."""

    @abc.abstractmethod
    def begin_draft(self, sequence: CachedSequence, window: int | None) -> NDArray[np.intp]:
        """Points the drafter at a sequence. Returns the slots of its latest tokens, as many as the graph can see."""

    @abc.abstractmethod
    def cache_size(self, length: int) -> int:
        """The cache size whose signatures run an active sequence of this length."""

    def holds_windows(self, lengths: Sequence[int], window: int) -> bool:
        """Whether the sliding layers have room for the last `window` tokens of sequences of these lengths."""
        return True

    def window_slots(self, sequence: CachedSequence, window: int) -> NDArray[np.intp] | None:
        """For a drafter: the slots of the last `window` tokens in sliding layers, if those have slots of their own."""
        return None

    def use_rows(self, count: int) -> None:  # noqa: B027 - plain graphs compute every row
        """Says how many rows of an imported drafter's next run are not padding."""

    def cos_and_sin(self, angles: NDArray[np.float32]) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """For a rope that no graph computes."""
        wide = angles.astype(np.float64)  # numpy's float32 cosine is less exact
        return np.cos(wide).astype(np.float32), np.sin(wide).astype(np.float32)

    def cost_class(self, tokens: int) -> int:
        """A class of cache lengths in which passes of one width cost about the same."""
        return self.cache_size(tokens)

    def is_repeatable(self, sequence: CachedSequence) -> bool:
        """Whether a pass over this sequence alone rounds as it would in a fresh model."""
        return True

    def max_cached(self, shape: Shape) -> int:
        """The most tokens that a signature can run after."""
        return shape.slots if self.has_fixed_slots else sys.maxsize

    def smallest_size(self, tokens: int) -> int:
        """The smallest cache size that holds so many tokens, or else the largest."""
        return next((size for size in self.cache_sizes if size >= tokens), self.cache_sizes[-1])
