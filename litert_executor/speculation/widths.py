"""What passes cost on this device, and how the rows of a pass are shared out among draft trees."""

import collections
import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from litert_executor.backends.litert.device import EMULATOR
from litert_executor.executor.model_runner import narrowest
from litert_executor.executor.tree import DraftTree
from litert_executor.speculation.growth import Prices
from litert_executor.speculation.head_trials import HeadTrials

# These stand among the sizes of pass for the steps of the MTP head.
STEP = 0
ROOT_STEP = -1

_FIXED_STEP_PRICE = 0.005  # as a share of a pass. A constant, so that no clock shapes the tree of a fixed width.
_SAMPLES = 5
_LIFETIME = 400  # passes; a size that was timed in a busy moment then gets another try
# Guesses on the low side, as shares of a one-row pass, so that what is untimed gets tried.
_ROW_COST = 0.08
_COUNTED_ROW_COST = 0.15  # where only the rows in use are computed
_LEAST_ROW_COST = 0.02
_STEP_COST = 0.05
_NPU_ROW_COST = 0.002  # its passes wait for the weights
_NOTABLE_CHANGE = 0.03  # an estimate that moves by less stays as it is, so that the prices are seldom worked out
_PRICES_LIFETIME = 50  # passes, after which they are worked out anyway, since an estimate may have expired


class PassCosts:
    """The recent times of each size of pass, for each of the back end's cost classes. They outlive a call.

    Where padding is free, a pass is priced by the rows in use, and so any number of rows may be chosen.
    """

    def __init__(self, widths: Sequence[int], accelerator: str = "cpu", *, skips_padding: bool = False) -> None:
        self._sizes = list(range(1, widths[-1] + 1) if skips_padding else widths)
        self._skips_padding = skips_padding
        self._row_cost = _NPU_ROW_COST if accelerator.startswith("npu") else _ROW_COST
        self._is_timed = not accelerator.startswith(EMULATOR)  # an emulator's times say nothing of a chip's
        self.head_trials = HeadTrials()
        self._passes = 0
        self._follows_step = False  # whether the head has run since the last pass
        # By size and cost class: the latest times, and their estimate with the pass at which it expires.
        self._times: dict[tuple[int, int], collections.deque[float]] = {}
        self._estimates: dict[tuple[int, int], tuple[float, int]] = {}
        self._prices: dict[int, tuple[Prices, int]] = {}  # by cost class, with the pass at which they expire

    def record_pass(self, rows: int, width: int, cost_class: int, seconds: float) -> None:
        self.record(rows if self._skips_padding else width, cost_class, seconds)

    def record(self, size: int, cost_class: int, seconds: float) -> None:
        """Counts one time. The estimate is a median that leans low: noise only adds, and a first run is slow."""
        # The head displaces weights from the processor's cache, so one row after it is slower than plain decoding.
        is_misleading = size == 1 and self._follows_step
        self._follows_step = size in (STEP, ROOT_STEP)
        if is_misleading or not self._is_timed:
            return
        key = size, cost_class
        times = self._times.setdefault(key, collections.deque(maxlen=_SAMPLES))
        estimate = self._seconds(size, cost_class)
        if key in self._estimates and estimate is None:  # it has expired
            del self._estimates[key]
            times.clear()
        times.append(seconds)
        if not self._follows_step:
            self._passes += 1
        if len(times) > 1:
            median = sorted(times)[(len(times) - 1) // 2]
            if estimate is None or abs(median - estimate) > _NOTABLE_CHANGE * estimate:
                estimate = median
                self._prices.pop(cost_class, None)
            self._estimates[key] = estimate, self._passes + _LIFETIME

    def prices(self, cost_class: int) -> Prices:
        """The seconds of each size of pass, and of a step of the head. What has not been timed is guessed."""
        prices, expiry = self._prices.get(cost_class, (None, 0))
        if prices is None or self._passes >= expiry:
            estimates = {size: self._seconds(size, cost_class) for size in self._sizes}
            known = {size: seconds for size, seconds in estimates.items() if seconds}
            passes = self._interpolated(known) if self._skips_padding and known else self._guessed(known)
            step = self._seconds(STEP, cost_class) if known else None
            root_step = self._seconds(ROOT_STEP, cost_class) if known else None
            prices = Prices(passes, step or passes[1] * _STEP_COST, self._is_timed and 1 not in known, root_step)
            self._prices[cost_class] = prices, self._passes + _PRICES_LIFETIME
        return prices

    def prices_by_row(self, cost_class: int) -> Prices:
        """As `prices`, for every number of rows up to the widest pass."""
        passes, step, _, root_step = self.prices(cost_class)
        by_row = {rows: passes[narrowest(rows, passes)] for rows in range(1, self._sizes[-1] + 1)}
        return Prices(by_row, step, root_step=root_step)

    def _guessed(self, known: Mapping[int, float]) -> dict[int, float]:
        """The seconds of every size, where those that are not known are guessed low."""
        row_cost = _COUNTED_ROW_COST if self._skips_padding else self._row_cost
        guesses = {size: 1 + row_cost * (size - 1) for size in self._sizes}
        unit = min((seconds / guesses[size] for size, seconds in known.items()), default=1.0)
        return {size: known.get(size, unit * guesses[size]) for size in self._sizes}

    def _interpolated(self, known: Mapping[int, float]) -> dict[int, float]:
        """The seconds of every number of rows, on lines through those that are known.

        Memory bounds a narrow pass and arithmetic a wide one, so the cost of a row only rises. The lines thus run low
        at both ends, and sizes get tried one by one, while a mere try of the widest could cost five plain passes.
        """
        points = {0: 0.0, **known}
        widest = max(known)
        base = min(known, key=lambda size: abs(size - widest / 2))  # far enough for the noise not to count
        if base == widest:
            slope = known[widest] * _COUNTED_ROW_COST / (1 + _COUNTED_ROW_COST * (widest - 1))
        else:
            slope = max((known[widest] - known[base]) / (widest - base), known[widest] * _LEAST_ROW_COST)
        points.setdefault(self._sizes[-1], known[widest] + slope * (self._sizes[-1] - widest))
        return dict(zip(self._sizes, np.interp(self._sizes, list(points), list(points.values())).tolist(), strict=True))

    def _seconds(self, size: int, cost_class: int) -> float | None:
        seconds, expiry = self._estimates.get((size, cost_class), (None, 0))
        return seconds if self._passes < expiry else None


def fixed_prices(width: int) -> Prices:
    """The prices for a request that has chosen its width."""
    return Prices({width: 1.0}, _FIXED_STEP_PRICE)


def share_of(by_row: Prices, trees: int, other_rows: int) -> Prices:
    """One tree's prices in a pass of several `trees` and `other_rows`, if every tree has as many rows as it has.

    A tree may ask for twice its even share of the spare rows, so that better drafts can win rows from worse ones.
    """
    widest = max(by_row.passes)
    spare = widest - other_rows - trees
    budget = 1 + min(spare, 2 * -(-spare // trees))
    passes = {}
    for rows in range(1, budget + 1):
        total = other_rows + trees * rows
        passes[rows] = by_row.passes[min(total, widest)] * max(total / widest, 1) / trees
    return Prices(passes, by_row.step, root_step=by_row.root_step)


def share_rows(
    trees: Sequence[DraftTree], costs: Mapping[int, float], *, other_rows: int = 0, least_drafts: int = 0
) -> list[int]:
    """How many first rows of each tree to verify, for the most expected tokens a second.

    `costs` has the seconds of each size of pass that may be chosen. Every root gets a row, and the likeliest drafts
    get the others. A tree without probabilities is verified whole, as far as there are rows.
    """
    drafts = []  # minus the rank, the row, the tree and the probability
    for index, tree in enumerate(trees):
        chances = tree.chances or [1.0] * len(tree)
        ranks = itertools.accumulate(chances[1:], min)  # a row cannot be verified without those before it
        drafts += [(-rank, row, index, chances[row]) for row, rank in enumerate(ranks, start=1)]
    drafts.sort()

    certain_rows = other_rows + len(trees)
    required = max(least_drafts, sum(len(tree) - 1 for tree in trees if tree.chances is None))
    largest = narrowest(min(certain_rows + len(drafts), max(costs)), costs)
    smallest = narrowest(min(certain_rows + required, largest), costs)

    def tokens_per_second(size: int) -> float:
        return (certain_rows + sum(chance for *_, chance in drafts[: size - certain_rows])) / costs[size]

    best = max((size for size in costs if smallest <= size <= largest), key=tokens_per_second)
    counts = [1] * len(trees)
    for _, _, index, _ in drafts[: best - certain_rows]:
        counts[index] += 1
    return counts
