"""Colours a stream's text by the drafter that proposed each token."""

import itertools
import sys

from litert_executor.cli.terminal import write_coloured
from litert_executor.engine.results import Piece

_CODES = {"mtp": 32, "context": 36, "recycled": 35, "lookahead": 33, "grammar": 34}  # ANSI colours
_OTHER = 31


class Colours:
    def __init__(self) -> None:
        self._used: set[str] = set()

    def write(self, piece: Piece) -> None:
        characters = zip(piece.text, piece.drafted_by, strict=False)
        for drafter, run in itertools.groupby(characters, key=lambda pair: pair[1]):
            text = "".join(character for character, _ in run)
            if drafter is None:
                sys.stdout.write(text)
            else:
                self._used.add(drafter)
                write_coloured(sys.stdout, text, _CODES.get(drafter, _OTHER))

    def write_legend(self) -> None:
        for index, drafter in enumerate(sorted(self._used)):
            sys.stderr.write(", " if index else "Drafted by ")
            write_coloured(sys.stderr, drafter, _CODES.get(drafter, _OTHER))
        print(". Plain text was not drafted." if self._used else "No text came from drafts.", file=sys.stderr)
