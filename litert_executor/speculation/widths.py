"""Chooses the width of a pass, from its drafts' acceptance probabilities and from what passes cost on this device."""

import collections
import itertools
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from litert_executor.backends.litert.environment import EMULATOR
from litert_executor.executor.executor import Executor
from litert_executor.executor.tree import DraftTree
from litert_executor.speculation.growth import Prices

STEP = 0  # stands among the widths for a step of the MTP head

_Result = TypeVar("_Result")
_FIXED_STEP_PRICE = 0.005  # as a share of a pass. A constant, so that no clock shapes the tree of a fixed width.
_SAMPLES = 5
_LIFETIME = 400  # passes; a width that was timed in a busy moment then gets another try
# Guesses on the low side, as shares of a one-row pass, so that what is untimed gets tried.
_ROW_COST, _STEP_COST = 0.08, 0.05
_PARTLY_FILLED = (2, 3)  # rows at which a pass is priced too, where its padding is free
_NPU_ROW_COST = 0.002  # its passes wait for the weights


class PassCosts:
    """The recent times of each width, for each of an executor's cost classes. They outlive a call."""

    def __init__(self, accelerator: str = "cpu", *, pays_by_row: bool = False) -> None:
        """An emulator's times say nothing of a chip's, so there the guesses stay.

        Where a pass `pays_by_row`, a wide one may cost as much as eight narrow ones, which is too much for a mere try.
        """
        self._pays_by_row = pays_by_row
        self._row_cost = _NPU_ROW_COST if accelerator.startswith("npu") else _ROW_COST
        self._is_timed = not accelerator.startswith(EMULATOR)
        self._passes = 0
        self._times: dict[tuple[int, int], collections.deque[float]] = {}
        self._known: dict[tuple[int, int], tuple[float, int]] = {}  # the seconds, and the pass at which they expire

    def record(self, width: int, cost_class: int, seconds: float) -> None:
        """Counts one time. The estimate is a median that leans low: noise only adds, and a first run is slow."""
        if not self._is_timed:
            return
        shape = width, cost_class
        times = self._times.setdefault(shape, collections.deque(maxlen=_SAMPLES))
        if shape in self._known and self._known[shape][1] <= self._passes:
            del self._known[shape]
            times.clear()
        times.append(seconds)
        self._passes += width != STEP
        if len(times) > 1:
            self._known[shape] = sorted(times)[(len(times) - 1) // 2], self._passes + _LIFETIME

    def prices(self, widths: Sequence[int], cost_class: int) -> Prices:
        guesses = {width: 1 + self._row_cost * (width - 1) for width in widths}
        known = {width: seconds for width in widths if (seconds := self._seconds(width, cost_class))}
        unit = min((seconds / guesses[width] for width, seconds in known.items()), default=1.0)
        step = self._seconds(STEP, cost_class) if known else None
        passes = {width: known.get(width, unit * guesses[width]) for width in widths}
        for narrower, width in itertools.pairwise(widths if self._pays_by_row else ()):
            if width not in known and narrower > max(_PARTLY_FILLED):
                passes[width] = passes[narrower] * guesses[width] / guesses[narrower]
        return Prices(passes, step or unit * _STEP_COST)

    def _seconds(self, width: int, cost_class: int) -> float | None:
        seconds, expiry = self._known.get((width, cost_class), (None, 0))
        return seconds if self._passes < expiry else None


class Pricing:
    """One request's view of the costs: it times its passes and the head's steps, and prices its next pass.

    Where padding is free, a pass is priced by the rows in use. On a slow CPU two or three often pay best.
    """

    def __init__(self, executor: Executor, costs: PassCosts, fixed_width: int | None) -> None:
        self._executor, self._costs, self._is_fixed = executor, costs, fixed_width is not None
        self.prices = Prices({fixed_width or 1: 1.0}, _FIXED_STEP_PRICE)
        partly_filled = [rows for rows in _PARTLY_FILLED if executor.skips_padding and rows < executor.widths[-1]]
        self._sizes = sorted({*executor.widths, *partly_filled})

    def update(self) -> None:
        if not self._is_fixed:
            self.prices = self._costs.prices(self._sizes, self._executor.cost_class)

    def record(self, rows: int, width: int, seconds: float) -> None:
        size = holding(rows, self._sizes) if self._executor.skips_padding else width
        self._costs.record(size, self._executor.cost_class, seconds)

    def timed_step(self, step: Callable[..., _Result]) -> Callable[..., _Result]:
        def run(*arguments: Any) -> _Result:
            start = time.perf_counter()
            result = step(*arguments)
            self._costs.record(STEP, self._executor.cost_class, time.perf_counter() - start)
            return result

        return run


def holding(rows: int, widths: Iterable[int]) -> int:
    """The narrowest of the widths that holds so many rows."""
    return min(width for width in widths if width >= rows)


def choose_width(tree: DraftTree, costs: Mapping[int, float], *, must_draft: bool) -> int:
    """The width with the most expected tokens for its cost. A tree without probabilities is verified whole."""
    enough, probabilities = holding(len(tree), costs), tree.chances
    if probabilities is None or enough == 1:
        return enough
    candidates = [width for width in costs if width <= enough and (width > 1 or not must_draft)]
    return max(candidates, key=lambda width: (1 + sum(probabilities[1:width])) / costs[width])
