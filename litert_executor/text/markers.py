"""Finds markers, such as `<think>` or a stop string, in text that comes in pieces."""

import bisect
import dataclasses
import functools
import re
from collections.abc import Collection, Sequence


@functools.lru_cache(maxsize=32)
def any_of(texts: frozenset[str]) -> re.Pattern[str]:
    """A pattern that matches any of the texts, and prefers the longest."""
    longest_first = sorted(filter(None, texts), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")  # the second never matches


def partial_start(text: str, markers: Collection[str]) -> int:
    """Where the text's longest suffix begins that is a prefix of a marker. Without one, it is the text's length."""
    ordered = sorted(markers)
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
        """The text that is now known to be no part of a marker."""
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
        self._held = rest[safe:]
        self._tail = passed[-self._longest :]
        return new


@dataclasses.dataclass
class StopStrings:
    """Ends a stream of text at the first stop string. It holds back an end that may yet become one."""

    found: bool = False
    held: str = ""

    def add(self, text: str, stops: Sequence[str]) -> str:
        """The text that is now known to come before any of the `stops`, which may differ from piece to piece."""
        text = self.held + text
        # The first to be complete wins, so the result does not depend on where tokens happen to end.
        matches = [(text.index(stop) + len(stop), text.index(stop)) for stop in stops if stop in text]
        if matches:
            _, begin = min(matches)
            self.found = True
            self.held = ""
            return text[:begin]
        safe = partial_start(text, stops)
        self.held = text[safe:]
        return text[:safe]
