"""A set of strings, which is asked about a string while that is still being written."""

import bisect
import math
import os
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence

from litert_executor.structured.patterns import Pattern

LAST_POINT = sys.maxunicode


class Strings:
    def __init__(
        self,
        constants: Iterable[str] | None = None,
        pattern: Pattern | None = None,
        shortest: int = 0,
        longest: float = math.inf,
    ) -> None:
        """A `pattern` must enforce the two lengths itself."""
        self._pattern = pattern
        self._shortest = shortest
        self._longest = longest
        self.constants: list[str] | None = None
        if constants is not None:
            self._constant_set = set(filter(self.contains, constants))
            self.constants = sorted(self._constant_set)

    @property
    def is_free(self) -> bool:
        """Whether its strings may have any characters."""
        return self.constants is None and self._pattern is None

    def contains(self, value: object) -> bool:
        if not isinstance(value, str):
            return False
        if self.constants is not None:
            return value in self._constant_set
        if self._pattern:
            return self._pattern.matches(value)
        return self._shortest <= len(value) <= self._longest

    def has_value(self, taken: Collection[object]) -> bool:
        """Whether it has a string that is not among `taken`."""
        return (self.contains("") and "" not in taken) or self.continues("", 0, LAST_POINT, taken)

    def continues(self, text: str, low: int, high: int, taken: Collection[object]) -> bool:
        """Whether a string that is not `taken` begins with `text`, and then has a code point from `low` to `high`."""
        if self.constants is not None:
            return any(one not in taken for one in self._constants_after(text, low, high))
        if not taken or (self.is_free and self._longest == math.inf):
            return self._has_next(text, low, high)
        waiting = [(text, low, high, [one for one in taken if isinstance(one, str)])]
        while waiting:  # follows the taken strings, until one of ours parts from them all
            text, low, high, rivals = waiting.pop()
            rivals = [one for one in rivals if one.startswith(text) and one != text]
            points = sorted(point for point in {ord(one[len(text)]) for one in rivals} if low <= point <= high)
            gaps = zip([low, *(point + 1 for point in points)], [*(point - 1 for point in points), high], strict=True)
            if any(self._has_next(text, first, last) for first, last in gaps if first <= last):
                return True
            for longer in (text + chr(point) for point in points if self._has_next(text, point, point)):
                if longer not in taken and self.contains(longer):
                    return True
                waiting.append((longer, 0, LAST_POINT, rivals))
        return False

    def forced(self, text: str) -> str:
        """The characters that must follow `text`."""
        if self.constants is None:
            return self._pattern.forced(text) if self._pattern else ""
        begin = bisect.bisect_left(self.constants, text)
        end = bisect.bisect_right(self.constants, text, key=lambda one: one[: len(text)])
        first_and_last = [self.constants[begin], self.constants[end - 1]] if begin < end else []
        return os.path.commonprefix(first_and_last)[len(text) :]  # noqa: RUF071

    def _has_next(self, text: str, low: int, high: int) -> bool:
        if self._pattern:
            return self._pattern.has_next(text, low, high)
        return len(text) < self._longest and self._shortest <= self._longest

    def _constants_after(self, text: str, low: int, high: int) -> Iterator[str]:
        assert self.constants is not None
        begin = bisect.bisect_left(self.constants, text + chr(low))
        end = bisect.bisect_right(self.constants, text + chr(high), begin, key=lambda one: one[: len(text) + 1])
        return map(self.constants.__getitem__, range(begin, end))


class Remainder:
    """A set of strings without those that match some patterns."""

    is_free = False

    def __init__(self, strings: Strings, banned: Sequence[Strings]) -> None:
        self._strings = strings
        self._banned = banned

    def contains(self, value: object) -> bool:
        return self._strings.contains(value) and not any(one.contains(value) for one in self._banned)

    def has_value(self, taken: Collection[object]) -> bool:
        return (self.contains("") and "" not in taken) or self.continues("", 0, LAST_POINT, taken)

    def continues(self, text: str, low: int, high: int, taken: Collection[object]) -> bool:
        """A pattern that matches a text with any of three unlike ends is taken to match it with every end."""
        is_lost = any(all(one.contains(text + end) for end in ("a", "0", "~é")) for one in self._banned)
        return not is_lost and self._strings.continues(text, low, high, taken)

    def forced(self, text: str) -> str:
        return self._strings.forced(text)
