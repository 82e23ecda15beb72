"""The shape of every guess: a tree of tokens, rooted at the last emitted one."""

import dataclasses
import numbers
import operator
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from litert_executor.errors import Error, OptionError
from litert_executor.images.tokens import ImageToken

_NUMBERS = (float, numbers.Real)  # the second is slow to test for


@dataclasses.dataclass(frozen=True)
class DraftTree:
    """Rows of one pass. Row 0 is the root, with parent -1; every other row follows an earlier row.

    `chances`, if given, estimates for each row the probability that it is accepted, ancestors and all. The engine
    then verifies only as many of the first rows as pay, so list the likeliest first.
    """

    tokens: Sequence[int]
    parents: Sequence[int]
    chances: Sequence[float] | None = None
    # For each row, the drafters that proposed it, the main one first. Not public.
    sources: Sequence[Sequence[str]] = dataclasses.field(default=(), repr=False, compare=False, kw_only=True)

    def __post_init__(self) -> None:
        tokens, parents = integers(self.tokens, "A draft tree's tokens"), integers(self.parents, "A tree's parents")
        if not tokens:
            raise Error("A draft tree has no rows. Give it at least its root, the last emitted token.")
        if len(tokens) != len(parents):
            raise Error(f"A draft tree has {len(tokens)} tokens but {len(parents)} parents. Give each token a parent.")
        if parents[0] != -1:
            raise Error(f"Row 0 of a draft tree is its root, so its parent must be -1, not {parents[0]}.")
        for row, parent in enumerate(parents[1:], start=1):
            if not 0 <= parent < row:
                raise Error(f"Row {row} of a draft tree has parent {parent}. Use an earlier row, 0 to {row - 1}.")
        object.__setattr__(self, "tokens", tokens)
        object.__setattr__(self, "parents", parents)
        if self.chances is not None:
            chances = list(self.chances) if isinstance(self.chances, Iterable) else []
            if len(chances) != len(tokens) or not all(isinstance(c, _NUMBERS) and 0 <= c <= 1 for c in chances):
                raise Error(f"A draft tree's chances must be {len(tokens)} numbers from 0 to 1, not {self.chances!r}.")
            object.__setattr__(self, "chances", chances)

    def __len__(self) -> int:
        return len(self.tokens)

    @classmethod
    def chain(cls, tokens: Sequence[int], chances: Sequence[float] | None = None) -> "DraftTree":
        """The tree in which each token follows the one before it."""
        tokens = integers(tokens, "A draft tree's tokens")
        return cls(tokens, range(-1, len(tokens) - 1), chances)

    @property
    def depths(self) -> list[int]:
        """Each row's distance from the root."""
        depths = [0]
        for parent in self.parents[1:]:
            depths.append(depths[parent] + 1)
        return depths


@dataclasses.dataclass(frozen=True)
class Scores:
    """What one pass made of a tree. Row i scores the token that follows row i of the tree."""

    logits: NDArray[np.float32]  # [rows, vocabulary]
    activations: NDArray[np.float32]  # the hidden states, [rows, hidden size], after the final norm

    def copy(self) -> "Scores":
        return Scores(self.logits.copy(), self.activations.copy())


def prune(tree: DraftTree, *, rows: int, depth: int) -> DraftTree:
    """The first `rows` rows of those that lie at most `depth` from the root."""
    return _part(tree, [row for row, row_depth in enumerate(tree.depths) if row_depth <= depth][:rows])


def first_chain(tree: DraftTree) -> DraftTree:
    """The path that goes on to each row's first child."""
    kept = [0]
    for row, parent in enumerate(tree.parents):
        kept += [row] if parent == kept[-1] else []
    return _part(tree, kept)


def _part(tree: DraftTree, kept: Sequence[int]) -> DraftTree:
    if len(kept) == len(tree):
        return tree
    renumbered = {-1: -1} | {row: index for index, row in enumerate(kept)}
    return DraftTree(
        [tree.tokens[row] for row in kept],
        [renumbered[tree.parents[row]] for row in kept],
        None if tree.chances is None else [tree.chances[row] for row in kept],
        sources=tree.sources and [tree.sources[row] for row in kept],
    )


def with_source(tree: DraftTree, name: str) -> DraftTree:
    """Credits every row to the drafter of that name, unless the tree has sources already."""
    return tree if tree.sources else dataclasses.replace(tree, sources=[(name,)] * len(tree))


def integers(values: Iterable[int], what: str, option: str | None = None) -> list[int]:
    """A list of Python ints, from any whole numbers (numpy's too). An image's tokens stay. `what` opens the error."""
    try:
        return [value if type(value) is ImageToken else operator.index(value) for value in values]
    except TypeError as error:
        raise OptionError(f"{what} must be a flat list of whole numbers: {error}.", option=option) from None
