"""Chooses the rows of a pass, from the drafter's chances and from what passes cost on this device."""

import collections
from collections.abc import Sequence

from drafters.tree import DraftTree

_SAMPLES = 16
_LIFETIME = 1000  # passes; a width that was timed in a busy moment then gets another try
_ROW_COST = 0.06  # a guess on the low side, as a share of a one-row pass, so that an untimed width gets tried


class PassCosts:
    """The recent times of each shape of pass. They outlive a call."""

    def __init__(self) -> None:
        self._passes = 0
        self._times: dict[tuple[int, int], collections.deque[float]] = {}
        self._last_timed: dict[tuple[int, int], int] = {}

    def record(self, width: int, slots: int, seconds: float) -> None:
        if self._known(width, slots) is None and len(self._times.get((width, slots), ())) > 1:
            del self._times[width, slots]
        self._times.setdefault((width, slots), collections.deque(maxlen=_SAMPLES)).append(seconds)
        self._passes += 1
        self._last_timed[width, slots] = self._passes

    def estimates(self, widths: Sequence[int], slots: int) -> dict[int, float]:
        """The cost of each width, in any one unit."""
        guesses = {width: 1 + _ROW_COST * (width - 1) for width in widths}
        known = {width: seconds for width in widths if (seconds := self._known(width, slots))}
        unit = min((seconds / guesses[width] for width, seconds in known.items()), default=1.0)
        return {width: known.get(width, unit * guesses[width]) for width in widths}

    def _known(self, width: int, slots: int) -> float | None:
        """The best recent time, since noise only adds. One time is not enough: a signature's first run is slow."""
        times = self._times.get((width, slots), ())
        return min(times) if len(times) > 1 and self._passes - self._last_timed[width, slots] < _LIFETIME else None


def choose_width(tree: DraftTree, costs: dict[int, float], *, must_draft: bool) -> int:
    """The width with the most expected tokens for its cost. A tree without chances gets one that holds all of it."""
    enough = min(width for width in costs if width >= len(tree))
    chances = tree.chances
    if chances is None or enough == 1:
        return enough
    candidates = [width for width in costs if width <= enough and (width > 1 or not must_draft)]
    return max(candidates, key=lambda width: (1 + sum(chances[1:width])) / costs[width])
