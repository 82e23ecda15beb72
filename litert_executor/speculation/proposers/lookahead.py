"""Lookahead decoding (Fu et al., 2024): Jacobi iteration finds n-grams in the same pass that verifies earlier ones."""

import collections
import dataclasses
from collections.abc import Sequence

from litert_executor.errors import OptionError
from litert_executor.executor.tree import DraftTree, Scores
from litert_executor.speculation.drafter import Drafter
from litert_executor.speculation.proposer import Proposer, Setup

# Lookahead decoding, laid out to fit the width of the pass.


def make(setup: Setup) -> Proposer | None:
    if not setup.takes_trees:
        raise OptionError(
            "Lookahead needs trees, and this bundle's graphs verify only chains. Use the drafter 'auto'.",
            option="drafter",
        )
    options, widths = setup.options, setup.widths
    rows, given = options.width or widths[-1], (options.lookahead_n, options.lookahead_w, options.lookahead_g)
    layout = Layout.fitting(rows, *given)
    if layout.rows <= rows:
        return Proposer(LookaheadDrafter(layout, from_text=not options.lookahead_unseeded))
    if not any(given):
        return None  # as with any drafter, one row leaves no room for drafts
    wide_enough = next((width for width in widths if width >= layout.rows), None)
    listed = ",".join(map(str, [*widths[1:], layout.rows]))
    raise OptionError(
        f"Lookahead with N={layout.ngram}, W={layout.window} and G={layout.guesses} takes (N-1)(W+G) = {layout.rows} "
        f"rows, but {'width is' if options.width else 'the widest pass of this bundle has'} {rows}. Lower them, or "
        + (f"use width {wide_enough}." if wide_enough else f"convert with --widths {listed}."),
        option="width",
    )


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
