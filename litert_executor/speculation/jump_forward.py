"""Jump-forward decoding: the tokens that a grammar forces are drafted, and drafts that it forbids are dropped."""

import heapq
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from litert_executor.executor.tree import DraftTree
from litert_executor.sampling.grammar import Grammar

SOURCE = ("grammar",)
_HINT_CHANCE = 0.95  # a model may spell forced text in another way, or put its keys in another order


class _Row(NamedTuple):
    token: int
    parent: int
    depth: int
    origin: int | None  # the row of the drafter's tree that has the same path
    grammar: Grammar  # after this row
    hinted: Sequence[int]  # what is known to be forced after it
    sources: Sequence[str]


def fit_to_grammar(tree: DraftTree, grammar: Grammar, hinted: Sequence[int], *, rows: int, depth: int) -> DraftTree:
    """Rebuilds a tree, likeliest row first. `hinted` are the tokens that the grammar forces after the root."""
    chances = tree.chances or [0.5**level for level in tree.depths]
    order = itertools.count()
    kept: list[_Row] = []
    probabilities: list[float] = []
    waiting = [(-1.0, next(order), _Row(tree.tokens[0], -1, 0, 0, grammar, hinted, ()))]
    while waiting and len(kept) < rows:
        minus_probability, _, row = heapq.heappop(waiting)
        kept.append(row)
        probabilities.append(-minus_probability)
        if row.depth < depth and len(kept) < rows and row.grammar.match.rest is None:
            for share, child in _children(row, len(kept) - 1, tree, chances):
                heapq.heappush(waiting, (minus_probability * share, next(order), child))
    tokens, parents = [row.token for row in kept], [row.parent for row in kept]
    return DraftTree(tokens, parents, probabilities, sources=[row.sources for row in kept])


def _children(row: _Row, index: int, tree: DraftTree, chances: Sequence[float]) -> Iterator[tuple[float, _Row]]:
    """The rows that may follow one, each with its share of that one's probability."""
    drafted = {tree.tokens[child]: child for child, parent in enumerate(tree.parents) if parent == row.origin}
    hinted = row.hinted or (row.grammar.hinted() if index else ())
    after_hint = row.grammar.after(hinted[0]) if hinted else None
    if after_hint:
        origin = drafted.pop(hinted[0], None)
        yield _HINT_CHANCE, _Row(hinted[0], index, row.depth + 1, origin, after_hint, hinted[1:], SOURCE)
    for token, child in drafted.items():
        after = row.grammar.after(token)
        if after:
            share = min(chances[child] / (chances[tree.parents[child]] or 1), 1.0)
            share *= 1 - _HINT_CHANCE if after_hint else 1
            yield share, _Row(token, index, row.depth + 1, child, after, (), tree.sources[child])
