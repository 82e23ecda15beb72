"""Finds markers in a text that comes in pieces."""

import bisect
import functools
import re
from collections.abc import Collection


@functools.lru_cache(maxsize=32)
def any_of(texts: frozenset[str]) -> re.Pattern[str]:
    """Matches the longest of the texts."""
    return re.compile("|".join(map(re.escape, sorted(filter(None, texts), key=len, reverse=True))) or "(?!)")


def partial_start(text: str, marks: Collection[str]) -> int:
    """Where an end of the text begins that may yet become one of the marks, or else its length."""
    ordered = sorted(marks)
    longest = max(map(len, ordered), default=0)
    for begin in range(max(len(text) - longest, 0), len(text)):
        index = bisect.bisect_left(ordered, text[begin:])
        if index < len(ordered) and ordered[index].startswith(text[begin:]):
            return begin
    return len(text)


class MarkerFilter:
    """Takes markers out of a stream of text."""

    def __init__(self, markers: frozenset[str]) -> None:
        self._markers = markers
        self._held = ""  # what may yet become a marker
        self._tail = ""  # the end of what has been let through
        self._longest = max(map(len, markers), default=0)

    def add(self, text: str, *, is_last: bool = False) -> str:
        if not self._markers:
            return text
        *before, rest = any_of(self._markers).split(self._held + text)
        passed = self._tail
        for part in before:
            passed += part
            if partial_start(passed, self._markers) < len(passed):  # the text on both sides could join to a marker
                passed += " "
        safe = len(rest) if is_last else partial_start(rest, self._markers)
        passed += rest[:safe]
        new = passed[len(self._tail) :]
        self._held, self._tail = rest[safe:], passed[-self._longest :]
        return new
