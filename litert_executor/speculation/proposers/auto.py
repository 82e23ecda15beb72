"""The default drafter: a blend of the MTP head, prompt lookup, earlier answers and recycled logits.

It backs off while drafting loses time, so that it is no slower than plain decoding on text that cannot be predicted.
"""

import time
from collections.abc import Sequence

from litert_executor.executor.tree import DraftTree, Scores
from litert_executor.speculation.drafter import Drafter
from litert_executor.speculation.growth import GrowingDrafter, Prices
from litert_executor.speculation.proposer import Proposer, Setup, growing_drafter

# The back-off's balance is the time that drafting has saved lately, in plain passes.
_BALANCE_DECAY = 0.95  # at each pass with drafting
_MIN_BALANCE = -2.0
_MAX_BALANCE = 3.0
_RETRY_CREDIT = 0.7  # what a retry after a pause may lose
_MIN_PAUSE = 4  # passes
_MAX_PAUSE = 64

_RESUMING_MATCH_LENGTH = 4  # a match this long with earlier text ends a pause
_MIN_SAMPLED_PROBABILITY = 0.1  # while sampled tokens average less, too few drafts would be accepted


def make(setup: Setup) -> Proposer | None:
    if setup.widths == (1,):
        return None
    drafter = growing_drafter(setup, setup.memory)
    if setup.options.width:  # the rows are paid for either way
        return Proposer(drafter, on_answer=setup.memory.add_answer)
    return Proposer(_WithBackoff(drafter, setup), may_skip=True, on_answer=setup.memory.add_answer)


class Backoff:
    """Exponential back-off: each retry that does not win back the lost time doubles the pause before the next."""

    def __init__(self) -> None:
        self._balance = 0.0
        self._pause = 0  # the length of the last one
        self._passes_to_wait = 0

    @property
    def is_paused(self) -> bool:
        return self._passes_to_wait > 0

    def record_skipped(self) -> None:
        """Counts a pass without drafting."""
        self._passes_to_wait -= 1

    def record_drafted(self, tokens: int, cost: float) -> None:
        """Counts a pass with drafting: the tokens that it gave, and its cost in plain passes."""
        self._balance = min(self._balance * _BALANCE_DECAY + tokens - cost, _MAX_BALANCE)
        self._passes_to_wait = 0
        if self._balance < _MIN_BALANCE:
            self._pause = min(max(2 * self._pause, _MIN_PAUSE), _MAX_PAUSE)
            self._passes_to_wait = self._pause
            self._balance = _MIN_BALANCE + _RETRY_CREDIT
        elif self._balance > 0:
            self._pause = 0


class _WithBackoff(Drafter):
    """Pauses a drafter while it loses time.

    Other requests work between `propose` and `observe`. So a pass is charged at the price that was quoted for it, and
    the clock runs only within those two calls.
    """

    def __init__(self, drafter: GrowingDrafter, setup: Setup) -> None:
        self._drafter = drafter
        self._setup = setup
        self._backoff = Backoff()
        self._prices: Prices | None = None  # of the pass at hand, if it has been drafted for
        self._propose_seconds = 0.0

    def start(self, prompt: Sequence[int]) -> None:
        self._drafter.start(prompt)

    def propose(self, sequence: Sequence[int], budget: int) -> DraftTree:
        self._prices = None
        noise = self._setup.noise
        if budget == 1 or (noise and noise.mean_probability < _MIN_SAMPLED_PROBABILITY):
            return DraftTree.chain(sequence[-1:], [1.0])
        # This indexes the prompt, and the tokens of any skipped passes. That is no cost of this tree, so it is untimed.
        match_length = self._drafter.match_length(sequence)
        if self._backoff.is_paused and match_length < _RESUMING_MATCH_LENGTH:
            self._backoff.record_skipped()
            return DraftTree.chain(sequence[-1:], [1.0])

        start = time.perf_counter()
        tree = self._drafter.propose(sequence, budget)
        self._propose_seconds = time.perf_counter() - start
        self._prices = self._setup.prices()
        return tree

    def observe(self, tree: DraftTree, scores: Scores, path: Sequence[int]) -> None:
        if self._prices is None:
            return
        start = time.perf_counter()
        self._drafter.observe(tree, scores, path)
        drafting_seconds = self._propose_seconds + time.perf_counter() - start
        seconds = self._prices.of_rows(len(tree)) + drafting_seconds
        self._backoff.record_drafted(len(path), cost=seconds / self._prices.of_rows(1))
