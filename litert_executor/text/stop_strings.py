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
        openings = (begin for begin in range(len(text)) if any(stop.startswith(text[begin:]) for stop in self._stops))
        safe = next(openings, len(text))
        self.held = text[safe:]
        return text[:safe]
