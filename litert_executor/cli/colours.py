"""Colours a stream's text by the drafter that proposed each token."""

import itertools

from litert_executor.engine.results import Piece

_CODES = {"mtp": 32, "context": 36, "recycled": 35, "lookahead": 33, "grammar": 34}  # ANSI colours
_OTHER = 31


class Colours:
    def __init__(self) -> None:
        self._used: set[str] = set()

    def of(self, piece: Piece) -> str:
        runs = itertools.groupby(zip(piece.text, piece.drafted_by, strict=False), key=lambda pair: pair[1])
        return "".join(self._coloured("".join(character for character, _ in run), name) for name, run in runs)

    def legend(self) -> str:
        names = ", ".join(self._coloured(name, name) for name in sorted(self._used))
        return f"Drafted by {names}. Plain text was not drafted." if names else "No text came from drafts."

    def _coloured(self, text: str, drafter: str | None) -> str:
        if drafter is None:
            return text
        self._used.add(drafter)
        return f"\x1b[{_CODES.get(drafter, _OTHER)}m{text}\x1b[0m"
