"""Jump-forward decoding: drafts the tokens that a grammar forces, and drops the drafts that it forbids."""

import heapq
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from litert_executor.executor.tree import DraftTree
from litert_executor.sampling.grammar import Grammar

_SOURCE = ("grammar",)
# Less than 1, because a model may tokenize forced text in another way, or put an object's keys in another order.
_FORCED_ACCEPTANCE = 0.95


class _Row(NamedTuple):
    token: int
    parent: int
    depth: int
    drafted_row: int | None  # the row with the same path in the drafter's tree
    grammar: Grammar  # after this row
    forced: Sequence[int]  # the tokens that are already known to be forced after this row
    sources: Sequence[str]


def fit_to_grammar(tree: DraftTree, grammar: Grammar, forced: Sequence[int], *, rows: int, depth: int) -> DraftTree:
    """Rebuilds a tree best first, within the grammar. `forced` are the tokens that it forces after the root."""
    chances = tree.chances or [0.5**level for level in tree.depths]
    root = _Row(tree.tokens[0], parent=-1, depth=0, drafted_row=0, grammar=grammar, forced=forced, sources=())
    tie_breaker = itertools.count()
    frontier = [(-1.0, next(tie_breaker), root)]  # a heap, by minus the acceptance probability
    kept: list[_Row] = []
    acceptances: list[float] = []
    while frontier and len(kept) < rows:
        minus_acceptance, _, row = heapq.heappop(frontier)
        kept.append(row)
        acceptances.append(-minus_acceptance)
        is_in_grammar = row.grammar.match.rest is None
        if is_in_grammar and row.depth < depth and len(kept) < rows:
            for probability, child in _children(row, len(kept) - 1, tree, chances):
                heapq.heappush(frontier, (minus_acceptance * probability, next(tie_breaker), child))
    return DraftTree(
        [row.token for row in kept], [row.parent for row in kept], acceptances, sources=[row.sources for row in kept]
    )


def _children(row: _Row, index: int, tree: DraftTree, chances: Sequence[float]) -> Iterator[tuple[float, _Row]]:
    """Yields the rows that may follow row `index`, each with its probability given that row."""
    drafted = {tree.tokens[child]: child for child, parent in enumerate(tree.parents) if parent == row.drafted_row}
    forced = row.forced
    if not forced and index > 0:  # the caller has asked the grammar about the root
        forced = row.grammar.forced_tokens()
    after_forced = row.grammar.after(forced[0]) if forced else None
    if after_forced:
        drafted_row = drafted.pop(forced[0], None)
        yield _FORCED_ACCEPTANCE, _Row(forced[0], index, row.depth + 1, drafted_row, after_forced, forced[1:], _SOURCE)
    for token, child in drafted.items():
        after = row.grammar.after(token)
        if after:
            probability = min(chances[child] / (chances[tree.parents[child]] or 1), 1.0)
            if after_forced:
                probability *= 1 - _FORCED_ACCEPTANCE
            yield probability, _Row(token, index, row.depth + 1, child, after, (), tree.sources[child])
