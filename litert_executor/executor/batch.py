"""What a pass is made of: for each sequence, its state and a tree of new rows."""

import dataclasses
import enum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from litert_executor.backends.interface import CachedSequence
from litert_executor.backends.kv_cache import DraftCache, KvCache, LayerState, Part
from litert_executor.backends.recurrent import RecurrentState
from litert_executor.executor.tree import DraftTree
from litert_executor.images.tokens import ImageToken, bidirectional_rows


@dataclasses.dataclass(eq=False)
class SequenceState:
    """All that a model remembers of one text."""

    layers: list[LayerState]  # the KV cache, and then a hybrid's states and an imported drafter's cache
    tokens: list[int] = dataclasses.field(default_factory=list)
    hidden_state: NDArray[np.float32] | None = None  # of the last token, if its pass scored it. The head starts there.
    has_long_rope: bool = False  # whether the tokens were cached with a longrope's long frequencies
    repeatable_length: int = 0  # leading tokens that were prefilled just as a fresh model would prefill them

    @property
    def length(self) -> int:
        return len(self.tokens)

    @property
    def kv_cache(self) -> KvCache:
        cache = self.layers[0]
        assert isinstance(cache, KvCache)
        return cache

    @property
    def cached(self) -> CachedSequence:
        return CachedSequence(self.kv_cache, len(self.tokens))

    @property
    def recurrent(self) -> RecurrentState | None:
        return next((layer for layer in self.layers if isinstance(layer, RecurrentState)), None)

    @property
    def draft_cache(self) -> DraftCache | None:
        return next((layer for layer in self.layers if isinstance(layer, DraftCache)), None)

    def restorable(self, length: int, step: int = 1) -> int:
        """The most tokens, up to `length` and a multiple of `step`, that it can be cut back to.

        A hybrid needs a checkpoint there. After an interrupt, even its own length may have none.
        An image's rows that have seen each other stay or go together.
        """
        first_lost = self.tokens[length] if length < len(self.tokens) else 0
        if isinstance(first_lost, ImageToken) and bidirectional_rows(first_lost):
            length -= first_lost.row
        return min((layer.restorable(length, step) for layer in self.layers), default=0)

    def parts(self) -> list[tuple[int, Part]]:
        """Its blocks and snapshots, each with the length to which the sequence must be cut to free it."""
        return [part for layer in self.layers for part in layer.parts()]

    def fork(self, length: int) -> "SequenceState":
        """The state after as many of the first `length` tokens as are restorable. It shares their memory."""
        length = self.restorable(length)
        return SequenceState(
            layers=[layer.fork(length) for layer in self.layers],
            tokens=self.tokens[:length],
            hidden_state=self.hidden_state if length == self.length else None,
            has_long_rope=self.has_long_rope,
            repeatable_length=min(self.repeatable_length, length),
        )

    def truncate(self, length: int) -> None:
        """Keeps as many of the first `length` tokens as are restorable, and frees the memory beyond them."""
        length = self.restorable(length)
        if length < self.length:
            self.hidden_state = None
        self.repeatable_length = min(self.repeatable_length, length)
        del self.tokens[length:]  # before the layers, so that an interrupt leaves no token without its state
        for layer in self.layers:
            layer.truncate(length)


class Scored(enum.Enum):
    """Which rows of a tree need logits."""

    ALL = enum.auto()  # a draft tree
    LAST = enum.auto()  # the chunk that ends a prompt
    NONE = enum.auto()  # an earlier chunk


class BatchItem(NamedTuple):
    state: SequenceState
    tree: DraftTree  # its root follows the state's tokens. A chunk of a prompt is a chain.
    scored: Scored = Scored.ALL

    @property
    def is_prefill(self) -> bool:
        return self.scored is not Scored.ALL


def common_prefix_length(first: list[int], second: list[int]) -> int:
    end = min(len(first), len(second))
    start = 0
    while start < end and first[start : start + 64] == second[start : start + 64]:  # far quicker than token by token
        start += 64
    return next((index for index in range(start, end) if first[index] != second[index]), end)
