"""Exact acceptance: a draft is accepted only if it is the very token that plain decoding draws."""

from litert_executor.executor.tree import DraftTree, Scores
from litert_executor.sampling.sampler import Sampler


def accept(tree: DraftTree, scores: Scores, sampler: Sampler, position: int) -> tuple[list[int], list[int]]:
    """The accepted path from the root, and the token drawn at each of its rows. The first goes at `position`."""
    paths = [[0]]  # all spell the same text; there are several where siblings repeat a token
    tokens: list[int] = []
    while True:
        tokens.append(sampler.draw(scores.logits[paths[0][-1]], position + len(tokens)))
        matches = [row for row, token in enumerate(tree.tokens) if token == tokens[-1]]
        longer = [[*path, row] for path in paths for row in matches if tree.parents[row] == path[-1]]
        if not longer or sampler.is_complete:
            return paths[0], tokens
        paths = longer
