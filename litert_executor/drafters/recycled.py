"""Candidates from the logits of earlier passes, rejected rows included (Token Recycling, Luo et al., 2024)."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from litert_executor.drafters.protocol import Scores
from litert_executor.drafters.tree import DraftTree

Candidates = dict[int, float]  # probabilities by token

_KEPT = 4  # candidates a row
_GAP = 2.5  # in logits, below the best
_MOST_TO_SORT = 32


class Recycler:
    """Keeps the likeliest tokens of earlier passes. It holds at most one entry for each token of the vocabulary."""

    def __init__(self) -> None:
        self.after: dict[int, Candidates] = {}  # what the model expected the last time that it saw a token
        self.beyond_miss: Candidates = {}  # what it expected after the draft that stood where the new root does
        self.passed_over: Candidates = {}  # the new root's rivals, which often come one token later

    def observe(self, tree: DraftTree, scores: Scores, path: Sequence[int]) -> None:
        rows = [_likeliest(logits) for logits in scores.logits]
        self.after.update(zip(tree.tokens, rows, strict=True))
        self.after.update((tree.tokens[row], rows[row]) for row in path)  # these had the true text before them
        self.passed_over = rows[path[-1]]
        self.beyond_miss = rows[tree.parents.index(path[-1])] if path[-1] in tree.parents else {}

    def skip(self) -> None:
        """A pass went by unseen."""
        self.beyond_miss = self.passed_over = {}


def _likeliest(logits: NDArray[np.float32]) -> Candidates:
    if not math.isfinite(best := logits.item(logits.argmax())):
        return {}
    (near,) = (logits >= best - _GAP).nonzero()
    if len(near) > _MOST_TO_SORT:
        near = near[logits[near].argpartition(-_MOST_TO_SORT)[-_MOST_TO_SORT:]]
    # After a pass has emptied the CPU's caches, each call of numpy costs more than all of this in plain Python.
    pairs = sorted(((math.exp(logits.item(token) - best), token) for token in near.tolist()), reverse=True)
    total = sum(weight for weight, _ in pairs)
    return {token: weight / total for weight, token in pairs[:_KEPT]}
