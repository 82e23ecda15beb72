"""Lookahead decoding (Fu et al., 2024): Jacobi iteration finds n-grams in the same pass that verifies earlier ones."""

import collections
import dataclasses
from collections.abc import Sequence

from litert_executor.errors import OptionError
from litert_executor.executor.tree import DraftTree, Scores
from litert_executor.speculation.drafter import Drafter
from litert_executor.speculation.proposer import Proposer, Setup

MAX_POOL_KEYS = 4096


def make(setup: Setup) -> Proposer | None:
    if not setup.takes_trees:
        raise OptionError(
            "Lookahead needs trees, and this bundle's graphs verify only chains. Use the drafter 'auto'.",
            option="drafter",
        )
    options = setup.options
    rows = options.width or setup.widths[-1]
    given = (options.lookahead_n, options.lookahead_w, options.lookahead_g)
    layout = Layout.fitting(rows, *given)
    if layout.rows <= rows:
        return Proposer(LookaheadDrafter(layout, from_text=not options.lookahead_unseeded))
    if not any(given):
        return None  # as with any drafter, one row leaves no room for drafts

    wide_enough = [width for width in setup.widths if width >= layout.rows]
    widths = ",".join(map(str, [*setup.widths[1:], layout.rows]))
    remedy = f"use width {wide_enough[0]}" if wide_enough else f"convert with --widths {widths}"
    limit = "width is" if options.width else "the widest pass of this bundle has"
    raise OptionError(
        f"Lookahead with N={layout.ngram}, W={layout.window} and G={layout.guesses} takes (N-1)(W+G) = {layout.rows} "
        f"rows, but {limit} {rows}. Lower them, or {remedy}.",
        option="width",
    )


@dataclasses.dataclass(frozen=True)
class Layout:
    """The paper's three parameters."""

    ngram: int  # N, the length of an n-gram
    window: int  # W, the columns of the Jacobi window
    guesses: int  # G, the most n-grams that a pass verifies

    @property
    def rows(self) -> int:
        return (self.ngram - 1) * (self.window + self.guesses)

    @classmethod
    def fitting(cls, rows: int, ngram: int | None, window: int | None, guesses: int | None) -> "Layout":
        """Chooses the parameters that are None so as to fill `rows`. If nothing fits, it gives the smallest layout."""
        if ngram is None:
            preferred_levels = min(2 + rows // 24, 4)
            fitting_levels = rows // ((window or 1) + (guesses or 1))
            ngram = 1 + max(1, min(preferred_levels, fitting_levels))
        columns = rows // (ngram - 1)
        window = window or max(1, columns - guesses if guesses else columns // 2)
        return cls(ngram, window, guesses or max(1, columns - window))


class NgramPool:
    """The most recent n-grams for each first token. It keeps the `MAX_POOL_KEYS` first tokens that it saw last."""

    def __init__(self, per_token: int) -> None:
        self._per_token = per_token
        self._tails = collections.OrderedDict[int, list[tuple[int, ...]]]()

    def add(self, ngram: Sequence[int]) -> None:
        tail = tuple(ngram[1:])
        others = [other for other in self._tails.pop(ngram[0], ()) if other != tail]
        self._tails[ngram[0]] = [tail, *others[: self._per_token - 1]]
        if len(self._tails) > MAX_POOL_KEYS:
            self._tails.popitem(last=False)

    def after(self, token: int) -> Sequence[tuple[int, ...]]:
        """The rest of each n-gram that starts with this token, the newest first."""
        return self._tails.get(token, ())


class LookaheadDrafter(Drafter):
    """Proposes the Jacobi window, and then the pool's n-grams for the root, each as a chain.

    The window has N - 1 levels of W columns, in row `level * W + column`. Level 0 is a chain whose first column is the
    root. Each column hangs down from level 0, one Jacobi step a level. The window follows the likeliest tokens whatever
    the sampler draws, since it only has to find n-grams.
    """

    def __init__(self, layout: Layout, *, from_text: bool = True) -> None:
        """`from_text` also puts the n-grams of the prompt and of the answer into the pool."""
        self._layout = layout
        self._from_text = from_text
        columns = layout.window
        rows = range(columns * (layout.ngram - 1))
        self._window_parents = [row - 1 if row < columns else row - columns for row in rows]
        self.start([0])

    def start(self, prompt: Sequence[int]) -> None:
        self._pool = NgramPool(self._layout.guesses)
        self._window = [prompt[-1 - row % len(prompt)] for row in range(len(self._window_parents))]  # any start will do
        self._next_ngram = 0  # the position of the text's first n-gram that is not yet in the pool

    def propose(self, sequence: Sequence[int], budget: int) -> DraftTree:
        size = self._layout.ngram
        while self._from_text and self._next_ngram + size <= len(sequence):
            self._pool.add(sequence[self._next_ngram : self._next_ngram + size])
            self._next_ngram += 1

        self._window[0] = sequence[-1]
        # A part of the window is of no use. Where the whole leaves no row for n-grams, the root alone stands for it.
        window_rows = len(self._window) if len(self._window) < budget else 1
        tokens = self._window[:window_rows]
        parents = self._window_parents[:window_rows]
        for tail in self._pool.after(sequence[-1]):
            parents += [0, *range(len(tokens), len(tokens) + len(tail) - 1)]
            tokens += tail
        return DraftTree(tokens[:budget], parents[:budget])

    def observe(self, tree: DraftTree, scores: Scores, path: Sequence[int]) -> None:
        """Takes one Jacobi step: the window's predictions become its last level, and each column gives an n-gram."""
        columns = self._layout.window
        rows = len(self._window)
        if tree.tokens[:rows] != self._window or tree.parents[:rows] != self._window_parents:  # it was not verified
            return
        levels = self._window + scores.logits[rows - columns : rows].argmax(axis=1).tolist()
        # The root has replaced the token that column 0 grew from, so that n-gram holds only if the root leads into it.
        first_column = 0 if levels[columns] == scores.logits[0].argmax() else 1
        for column in range(first_column, columns):
            self._pool.add(levels[column::columns])
        self._window = levels[columns:]
