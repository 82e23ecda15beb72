"""Candidates from the logits of earlier passes, rejected rows included (Token Recycling, Luo et al., 2024)."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from litert_executor.drafters.memory import Memory
from litert_executor.drafters.protocol import Scores
from litert_executor.drafters.tree import DraftTree
from litert_executor.drafters.trust import Candidates

_KEPT = 4  # candidates a row
_GAP = 2.5  # in logits, below the best
_MOST_TO_SORT = 32


class Recycler:
    """Keeps the likeliest tokens of a call's passes: those of the last one here, and all of them in the memory."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self.beyond_miss: Candidates = {}  # what the model expected after the draft that stood where the new root does
        self.passed_over: Candidates = {}  # the new root's rivals, which often come one token later

    def observe(self, tree: DraftTree, scores: Scores, path: Sequence[int], before: Sequence[int]) -> list[Candidates]:
        """Returns each row's candidates, the likeliest first. `before` has the token before the root, if any."""
        rows = [_likeliest(logits) for logits in scores.logits]
        for row in sorted(range(len(rows)), key=path.__contains__):  # the path had the true text before it
            token, parent = tree.tokens[row], tree.parents[row]
            self._memory.record((token,), rows[row])
            if row or before:
                self._memory.record((tree.tokens[parent] if row else before[0], token), rows[row])
        self.passed_over = rows[path[-1]]
        self.beyond_miss = rows[tree.parents.index(path[-1])] if path[-1] in tree.parents else {}
        return rows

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
