"""Ends a stream of text at the first stop string."""

from collections.abc import Sequence


class StopStrings:
    """Lets text through, but holds back an end that may yet become a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.found = False
        self.held = ""
        self._stops = stops

    def add(self, text: str) -> str:
        """The text that is now known to come before any stop string."""
        text = self.held + text
        # The first to be complete wins, so the result does not depend on where tokens happen to end.
        matches = [(begin + len(stop), begin) for stop in self._stops if (begin := text.find(stop)) >= 0]
        if matches:
            self.found, self.held = True, ""
            return text[: min(matches)[1]]
        safe = partial_start(text, self._stops)
        self.held = text[safe:]
        return text[:safe]


def partial_start(text: str, marks: Sequence[str]) -> int:
    """Where an end of the text begins that may yet become one of the marks, or else its length."""
    begins = range(max(len(text) - max(map(len, marks), default=0), 0), len(text))
    return next((begin for begin in begins if any(mark.startswith(text[begin:]) for mark in marks)), len(text))
