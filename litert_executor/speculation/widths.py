"""Chooses the width of a pass, from its drafts' acceptance probabilities and from what passes cost on this device."""

import collections
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from litert_executor.drafters.growth import Prices
from litert_executor.drafters.tree import DraftTree
from litert_executor.executor.executor import Executor
from litert_executor.runtime.environment import EMULATOR

STEP = 0  # stands among the widths for a step of the MTP head

_Result = TypeVar("_Result")
_FIXED_STEP_PRICE = 0.005  # as a share of a pass. A constant, so that no clock shapes the tree of a fixed width.
_SAMPLES = 5
_LIFETIME = 400  # passes; a width that was timed in a busy moment then gets another try
# Guesses on the low side, as shares of a one-row pass, so that what is untimed gets tried.
_ROW_COST, _STEP_COST = 0.08, 0.05
_NPU_ROW_COST = 0.002  # its passes wait for the weights


class PassCosts:
    """The recent times of each width, for each of an executor's cost classes. They outlive a call."""

    def __init__(self, accelerator: str = "cpu") -> None:
        """An emulator's times say nothing of a chip's, so there the guesses stay."""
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
        return Prices({width: known.get(width, unit * guesses[width]) for width in widths}, step or unit * _STEP_COST)

    def _seconds(self, width: int, cost_class: int) -> float | None:
        seconds, expiry = self._known.get((width, cost_class), (None, 0))
        return seconds if self._passes < expiry else None


class Pricing:
    """One request's view of the costs: it times its passes and the head's steps, and prices its next pass."""

    def __init__(self, executor: Executor, costs: PassCosts, fixed_width: int | None) -> None:
        self._executor, self._costs, self._is_fixed = executor, costs, fixed_width is not None
        self.prices = Prices({fixed_width or 1: 1.0}, _FIXED_STEP_PRICE)

    def update(self) -> None:
        if not self._is_fixed:
            self.prices = self._costs.prices(self._executor.widths, self._executor.cost_class)

    def record(self, width: int, seconds: float) -> None:
        self._costs.record(width, self._executor.cost_class, seconds)

    def timed_step(self, step: Callable[..., _Result]) -> Callable[..., _Result]:
        def run(*arguments: Any) -> _Result:
            start = time.perf_counter()
            result = step(*arguments)
            self.record(STEP, time.perf_counter() - start)
            return result

        return run


def choose_width(tree: DraftTree, costs: Mapping[int, float], *, must_draft: bool) -> int:
    """The width with the most expected tokens for its cost. A tree without probabilities is verified whole."""
    enough, probabilities = min(width for width in costs if width >= len(tree)), tree.chances
    if probabilities is None or enough == 1:
        return enough
    candidates = [width for width in costs if width <= enough and (width > 1 or not must_draft)]
    return max(candidates, key=lambda width: (1 + sum(probabilities[1:width])) / costs[width])
