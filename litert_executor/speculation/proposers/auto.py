"""The default drafter: a blend of the MTP head, prompt lookup, earlier answers and recycled logits.

It backs off while drafting loses time, so that it is no slower than plain decoding on text that cannot be predicted.
"""

import time
from collections.abc import Sequence

from litert_executor.executor.tree import DraftTree, Scores
from litert_executor.speculation.drafter import Drafter
from litert_executor.speculation.growth import GrowingDrafter, Prices
from litert_executor.speculation.proposer import Proposer, Setup, growing_drafter

# The back-off's balance is the time that drafting has saved, in plain passes.
_FIRST_BALANCE = 0.5
_ALLOWANCE = 0.005  # is added at each pass
_MAX_BALANCE = 3.0
_MIN_BALANCE = -5.0
_CREDIT_PASSES = 10  # the balance may be overdrawn by what so many passes are expected to save
_SAVING_DECAY = 0.8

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
    """Pauses drafting once it has lost more time than it has saved, beyond a small allowance for each pass.

    A few misses in a row are no reason to pause, so drafts that are expected to pay get credit.
    """

    def __init__(self) -> None:
        self._balance = _FIRST_BALANCE
        self._expected_saving = 0.0  # of a pass, as a running mean

    @property
    def is_paused(self) -> bool:
        return self._balance + _CREDIT_PASSES * max(self._expected_saving, 0.0) <= 0

    def record_skipped(self) -> None:
        """Counts a pass without drafting."""
        self._balance += _ALLOWANCE

    def record_drafted(self, tokens: int, expected_tokens: float, cost: float) -> None:
        """Counts a pass with drafting. Its `cost` is in plain passes."""
        self._balance = min(max(self._balance + _ALLOWANCE + tokens - cost, _MIN_BALANCE), _MAX_BALANCE)
        self._expected_saving += (1 - _SAVING_DECAY) * (expected_tokens - cost - self._expected_saving)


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
        self._drafting_seconds: float | None = None  # that the last pass was charged

    def start(self, prompt: Sequence[int]) -> None:
        self._drafter.start(prompt)

    def propose(self, sequence: Sequence[int], budget: int) -> DraftTree:
        self._prices = None
        noise = self._setup.noise
        prices = self._setup.prices()
        is_hopeless = noise and noise.mean_probability < _MIN_SAMPLED_PROBABILITY
        if budget == 1 or is_hopeless or prices.is_plain_guessed:
            return DraftTree.chain(sequence[-1:], [1.0])
        # This indexes the prompt, and the tokens of any skipped passes. That is no cost of this tree, so it is untimed.
        match_length = self._drafter.match_length(sequence)
        if self._backoff.is_paused and match_length < _RESUMING_MATCH_LENGTH:
            self._backoff.record_skipped()
            return DraftTree.chain(sequence[-1:], [1.0])

        self._drafter.uses_head = not prices.is_head_costly or self._setup.head_trials.should_use_head()
        start = time.perf_counter()
        tree = self._drafter.propose(sequence, budget)
        self._propose_seconds = time.perf_counter() - start
        self._prices = prices
        return tree

    def observe(self, tree: DraftTree, scores: Scores, path: Sequence[int]) -> None:
        if self._prices is None:
            return
        start = time.perf_counter()
        self._drafter.observe(tree, scores, path)
        prices = self._prices
        seconds = self._propose_seconds + time.perf_counter() - start
        # A first run or another process can make one time far too long, and that must not pause the drafts.
        most_seconds = 2 * max(self._drafting_seconds or prices.step, prices.root_step or 0.0)
        self._drafting_seconds = min(seconds, most_seconds)
        cost = (prices.of_rows(len(tree)) + self._drafting_seconds) / prices.of_rows(1)
        if prices.is_head_costly:
            trials = self._setup.head_trials
            is_trial = self._drafter.uses_head != trials.does_head_pay
            trials.record(self._drafter.uses_head, len(path), cost)
            if is_trial:  # its loss is no reason to pause the better choice
                return
        self._backoff.record_drafted(len(path), sum(tree.chances or [1.0]), cost)
