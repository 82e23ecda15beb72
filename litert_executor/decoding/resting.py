"""Stops drafting while it loses time, so that "auto" is no slower than "none" on text that cannot be guessed."""

_MEMORY = 0.9  # the share of the balance that is kept at each pass with drafting
_LEAST, _MOST = -0.5, 2.0  # the balance, in plain passes
_LONGEST_REST = 32  # passes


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
        self._balance = min(max(self._balance * _MEMORY, _LEAST) + tokens - cost, _MOST)
        if self._balance < _LEAST or (self._length and self._balance < 0):
            self._left = self._length = min(2 * self._length or 1, _LONGEST_REST)
        else:
            self._left, self._length = 0, self._length // 2
