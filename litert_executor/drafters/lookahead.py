"""Lookahead decoding (Fu et al., 2024): Jacobi iteration finds n-grams in the same pass that verifies earlier ones."""

import collections
import dataclasses
from collections.abc import Sequence

from litert_executor.drafters.protocol import Drafter, Scores
from litert_executor.drafters.tree import DraftTree

POOL_KEYS = 4096  # first tokens that the pool keeps n-grams for


@dataclasses.dataclass(frozen=True)
class Layout:
    ngram: int  # N
    window: int  # W
    guesses: int  # G

    @property
    def rows(self) -> int:
        return (self.ngram - 1) * (self.window + self.guesses)

    @classmethod
    def fitting(cls, rows: int, ngram: int | None, window: int | None, guesses: int | None) -> "Layout":
        """Fills in what is not given so as to use `rows` well. If nothing fits, the result is the smallest there is."""
        if ngram is None:
            ngram = 1 + max(1, min(2 if rows < 24 else 3 if rows < 48 else 4, rows // ((window or 1) + (guesses or 1))))
        columns = rows // (ngram - 1)
        window = window or max(1, columns - guesses if guesses else columns // 2)
        return cls(ngram, window, guesses or max(1, columns - window))


class NgramPool:
    """For each first token, the few n-grams that were seen last. Bounded, so the oldest first tokens go."""

    def __init__(self, each: int) -> None:
        self._each = each
        self._tails: collections.OrderedDict[int, list[tuple[int, ...]]] = collections.OrderedDict()

    def __len__(self) -> int:
        return sum(map(len, self._tails.values()))

    def add(self, ngram: Sequence[int]) -> None:
        first, tail = ngram[0], tuple(ngram[1:])
        others = [other for other in self._tails.pop(first, ()) if other != tail]
        self._tails[first] = [tail, *others[: self._each - 1]]
        if len(self._tails) > POOL_KEYS:
            self._tails.popitem(last=False)

    def after(self, first: int) -> Sequence[tuple[int, ...]]:
        """The newest first."""
        return self._tails.get(first, ())


class LookaheadDrafter(Drafter):
    """The window is N - 1 levels of W columns, and row `level * W + column` of the tree.

    Level 0 is a chain from the root, which is its first column. Each column then hangs down from level 0, one Jacobi
    step a level. The window takes the likeliest token whatever the sampler draws, since it only has to find n-grams.
    """

    def __init__(self, layout: Layout, *, from_text: bool = True) -> None:
        """`from_text` also puts the n-grams of the prompt, and of the text since, into the pool."""
        self._layout, self._from_text = layout, from_text
        columns, rows = layout.window, layout.window * (layout.ngram - 1)
        self._parents = [row - 1 if row < columns else row - columns for row in range(rows)]
        self.start([0])

    def start(self, prompt: Sequence[int]) -> None:
        self.pool = NgramPool(self._layout.guesses)
        self._window = [prompt[-1 - row % len(prompt)] for row in range(len(self._parents))]  # any start will do
        self._read = 0  # n-grams of the text that are in the pool

    def propose(self, sequence: Sequence[int], budget: int) -> DraftTree:
        size = self._layout.ngram
        while self._from_text and self._read + size <= len(sequence):
            self.pool.add(sequence[self._read : self._read + size])
            self._read += 1
        self._window[0] = sequence[-1]
        tokens, parents = list(self._window), list(self._parents)
        for tail in self.pool.after(sequence[-1]):
            parents += [0, *range(len(tokens), len(tokens) + len(tail) - 1)]
            tokens += tail
        return DraftTree(tokens, parents)

    def observe(self, tree: DraftTree, scores: Scores, path: Sequence[int]) -> None:
        columns, rows = self._layout.window, len(self._window)
        if (tree.tokens[:rows], tree.parents[:rows]) != (self._window, self._parents):  # the engine pruned the window
            return
        steps = self._window + scores.logits[rows - columns : rows].argmax(axis=1).tolist()
        # The root has taken the place of what column 0 grew from, so that n-gram holds only if the root leads into it.
        for column in range(int(steps[columns] != scores.logits[0].argmax()), columns):
            self.pool.add(steps[column::columns])
        self._window = steps[columns:]
