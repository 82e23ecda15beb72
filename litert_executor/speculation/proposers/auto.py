"""A blend of the MTP head, prompt lookup and what it has seen before. It backs off while drafting loses time."""

import time
from collections.abc import Sequence

from litert_executor.executor.tree import DraftTree, Scores
from litert_executor.speculation.drafter import Drafter
from litert_executor.speculation.growth import GrowingDrafter
from litert_executor.speculation.proposer import Proposer, Setup
from litert_executor.speculation.widths import holding

# Stops drafting while it loses time, so that "auto" is no slower than "none" on text that cannot be guessed.

_MEMORY = 0.95  # the share of the balance that is kept at each pass with drafting
_LEAST, _MOST = -2.0, 3.0  # the balance, in plain passes
_CREDIT = 0.7  # what a try after a pause may lose
_SHORTEST_PAUSE, _LONGEST_PAUSE = 4, 64  # passes


class Backoff:
    """Exponential backoff: each try that does not win back the lost time doubles the pause before the next."""

    def __init__(self) -> None:
        self._balance = 0.0
        self._length = self._left = 0

    def skips(self) -> bool:
        """Whether this pass should go without drafts. Ask once a pass."""
        self._left -= 1
        return self._left >= 0

    def record(self, tokens: int, cost: float) -> None:
        """Counts what a pass with drafting gave, and what it cost in plain passes."""
        self._balance = min(self._balance * _MEMORY + tokens - cost, _MOST)
        self._left = 0
        if self._balance < _LEAST:
            self._left = self._length = min(2 * self._length or _SHORTEST_PAUSE, _LONGEST_PAUSE)
            self._balance = _LEAST + _CREDIT
        elif self._balance > 0:
            self._length = 0


_WAKING_MATCH = 4  # a match with earlier text of this many tokens ends a backoff
# Drafting is off while sampled tokens average less than this probability: too few drafts would be accepted.
_LEAST_PROBABILITY = 0.1


def make(setup: Setup) -> Proposer | None:
    if setup.widths == (1,):
        return None
    blend = GrowingDrafter(
        setup.step,
        setup.prices,
        setup.noise,
        setup.stop_tokens,
        memory=setup.memory,
        wide_step=setup.wide_step,
        branches=setup.takes_trees,
    )
    if setup.options.width:
        return Proposer(blend, on_answer=setup.memory.add_answer)
    return Proposer(_WithBackoff(blend, setup), may_skip=True, on_answer=setup.memory.add_answer)


class _WithBackoff(Drafter):
    def __init__(self, blend: GrowingDrafter, setup: Setup) -> None:
        self._blend, self._setup, self._backoff = blend, setup, Backoff()
        self._seconds: float | None = None  # that the last tree took, if one was drafted

    def start(self, prompt: Sequence[int]) -> None:
        self._blend.start(prompt)

    def propose(self, sequence: Sequence[int], budget: int) -> DraftTree:
        start, self._seconds = time.perf_counter(), None
        if self._is_off(sequence):
            return DraftTree([sequence[-1]], [-1], [1.0])
        tree = self._blend.propose(sequence, budget)
        self._seconds = time.perf_counter() - start
        return tree

    def observe(self, tree: DraftTree, scores: Scores, path: Sequence[int]) -> None:
        if self._seconds is not None:
            start, passes = time.perf_counter(), self._setup.prices().passes
            self._blend.observe(tree, scores, path)
            cost = self._seconds + passes[holding(len(tree), passes)] + time.perf_counter() - start
            self._backoff.record(len(path), cost / passes[1])

    def _is_off(self, sequence: Sequence[int]) -> bool:
        if self._setup.noise and self._setup.noise.mean_probability < _LEAST_PROBABILITY:
            return True
        return self._backoff.skips() and self._blend.match_length(sequence) < _WAKING_MATCH
