"""Stops drafting while it loses time, so that "auto" is no slower than "none" on text that cannot be guessed."""

_MEMORY = 0.95  # the share of the balance that is kept at each pass with drafting
_LEAST, _MOST = -2.0, 3.0  # the balance, in plain passes
_CREDIT = 0.7  # what a try after a rest may lose
_SHORTEST_REST, _LONGEST_REST = 4, 64  # passes


class Resting:
    """Each try that does not win back the loss doubles the rest before the next."""

    def __init__(self) -> None:
        self._balance = 0.0
        self._length = self._left = 0

    def rests(self) -> bool:
        """Ask once a pass."""
        self._left -= 1
        return self._left >= 0

    def book(self, tokens: int, cost: float) -> None:
        """What a pass with drafting gave, and what it cost in plain passes."""
        self._balance = min(self._balance * _MEMORY + tokens - cost, _MOST)
        self._left = 0
        if self._balance < _LEAST:
            self._left = self._length = min(2 * self._length or _SHORTEST_REST, _LONGEST_REST)
            self._balance = _LEAST + _CREDIT
        elif self._balance > 0:
            self._length = 0
