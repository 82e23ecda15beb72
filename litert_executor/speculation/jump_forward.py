"""Jump-forward decoding: the tokens that a grammar forces are drafted, and drafts that it forbids are dropped."""

import heapq
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from litert_executor.drafters.tree import DraftTree
from litert_executor.sampling.grammar import Grammar

SOURCE = ("grammar",)


class _Row(NamedTuple):
    path: tuple[int, ...]  # the tokens below the root
    parent: int
    origin: int | None  # the row of the drafter's tree that has the same path
    forced: Sequence[int]  # what is known to be forced after it
    sources: Sequence[str]


def fit_to_grammar(tree: DraftTree, grammar: Grammar, *, rows: int, depth: int) -> DraftTree:
    """Rebuilds a tree, likeliest row first. A forced row is as likely as its parent."""
    given, sources = tree.chances or [0.5**level for level in tree.depths], tree.sources
    order, kept, probabilities = itertools.count(), list[_Row](), list[float]()
    waiting = [(-1.0, next(order), _Row((), -1, 0, (), ()))]
    while waiting and len(kept) < rows:
        minus_probability, _, row = heapq.heappop(waiting)
        kept.append(row)
        probabilities.append(-minus_probability)
        if len(row.path) == depth or len(kept) == rows:
            continue
        children = {tree.tokens[child]: child for child, parent in enumerate(tree.parents) if parent == row.origin}
        if not (forced := row.forced):
            with grammar.after(row.path):
                forced = grammar.forced()
                allowed = [token for token in children if not forced and grammar.allows(token)]
        if forced:
            child = _Row((*row.path, forced[0]), len(kept) - 1, children.get(forced[0]), forced[1:], SOURCE)
            heapq.heappush(waiting, (minus_probability, next(order), child))
        elif row.origin is not None:
            for token in allowed:
                share = min(given[children[token]] / (given[row.origin] or 1), 1.0)
                child = _Row((*row.path, token), len(kept) - 1, children[token], (), sources[children[token]])
                heapq.heappush(waiting, (minus_probability * share, next(order), child))
    tokens = [tree.tokens[0], *(row.path[-1] for row in kept[1:])]
    return DraftTree(tokens, [row.parent for row in kept], probabilities, sources=[row.sources for row in kept])
