"""Ends a stream of text at the first stop string."""

from collections.abc import Sequence

from litert_executor.text.searching import partial_start


class StopStrings:
    """Lets text through, but holds back an end that may yet become a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.found = False
        self.held = ""
        self._stops = stops

    def add(self, text: str, only: Sequence[str] | None = None) -> str:
        """The text that is now known to come before any stop string. `only` has those that count in this part of it."""
        stops = self._stops if only is None else only
        text = self.held + text
        # The first to be complete wins, so the result does not depend on where tokens happen to end.
        matches = [(text.index(stop) + len(stop), text.index(stop)) for stop in stops if stop in text]
        if matches:
            self.found, self.held = True, ""
            return text[: min(matches)[1]]
        safe = partial_start(text, stops)
        self.held = text[safe:]
        return text[:safe]
