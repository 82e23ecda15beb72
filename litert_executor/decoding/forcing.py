"""Fits a tree to a grammar: what it forbids goes, and what it forces is drafted."""

import heapq
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from drafters.tree import DraftTree
from litert_executor.decoding.grammar import Grammar

SOURCE = ("grammar",)


class _Row(NamedTuple):
    path: tuple[int, ...]  # the tokens below the root
    parent: int
    origin: int | None  # the row of the drafter's tree that has the same path
    forced: Sequence[int]  # what is known to be forced after it
    sources: Sequence[str]


def fit_to_grammar(
    tree: DraftTree, sources: Sequence[Sequence[str]], grammar: Grammar, *, rows: int, depth: int
) -> tuple[DraftTree, list[Sequence[str]]]:
    """Likeliest row first. A forced row is as likely as its parent. `tree` must have chances."""
    assert tree.chances is not None
    order, kept, chances = itertools.count(), list[_Row](), list[float]()
    waiting = [(-1.0, next(order), _Row((), -1, 0, (), ()))]
    while waiting and len(kept) < rows:
        minus_chance, _, row = heapq.heappop(waiting)
        kept.append(row)
        chances.append(-minus_chance)
        if len(row.path) == depth or len(kept) == rows:
            continue
        children = {tree.tokens[child]: child for child, parent in enumerate(tree.parents) if parent == row.origin}
        if not (forced := row.forced):
            with grammar.after(row.path):
                forced = grammar.forced()
                allowed = [token for token in children if not forced and grammar.allows(token)]
        if forced:
            child = _Row((*row.path, forced[0]), len(kept) - 1, children.get(forced[0]), forced[1:], SOURCE)
            heapq.heappush(waiting, (minus_chance, next(order), child))
        elif row.origin is not None:
            for token in allowed:
                share = min(tree.chances[children[token]] / (tree.chances[row.origin] or 1), 1.0)
                child = _Row((*row.path, token), len(kept) - 1, children[token], (), sources[children[token]])
                heapq.heappush(waiting, (minus_chance * share, next(order), child))
    tokens = [tree.tokens[0], *(row.path[-1] for row in kept[1:])]
    return DraftTree(tokens, [row.parent for row in kept], chances), [row.sources for row in kept]
