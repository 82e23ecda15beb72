"""Stops drafting while it loses time, so that "auto" is no slower than "none" on text that cannot be guessed."""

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
