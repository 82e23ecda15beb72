"""Shows control characters as text at a terminal, where a reply or a file's name could otherwise give commands.

The filter is on the streams themselves, so it covers every command, error and warning. A pipe gets the text as it is.
"""

import os
import re
import sys
from collections.abc import Iterable
from typing import Any, TextIO

_CONTROL = re.compile(r"\r(?!\n)|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")
_PROGRESS_BAR = re.compile(r"\r|(\x1b\[A)+\Z")  # how tqdm begins a write: back to the line's start, or lines up


class _Filtered:
    def __init__(self, stream: TextIO, *, shows_progress: bool) -> None:
        self.unfiltered, self._shows_progress = stream, shows_progress

    def write(self, text: str) -> int:
        movement = _PROGRESS_BAR.match(text) if self._shows_progress else None
        start = movement.end() if movement else 0
        self.unfiltered.write(text[:start] + _CONTROL.sub(_spelled, text[start:]))
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.unfiltered, name)


def filter_output() -> None:
    """Puts the filter on stdout and on stderr, where each is a terminal."""
    for name in ("stdout", "stderr"):
        stream = unfiltered(getattr(sys, name))
        if stream.isatty():
            setattr(sys, name, _Filtered(stream, shows_progress=name == "stderr"))
            os.environ["PYTHON_COLORS"] = "0"  # or the colours of newer Pythons' help would be spelled out


def unfiltered(stream: Any) -> TextIO:
    """The stream for our own escape sequences."""
    return stream.unfiltered if isinstance(stream, _Filtered) else stream


def write_coloured(stream: TextIO, text: str, colour: int) -> None:
    """`colour` is an ANSI code."""
    unfiltered(stream).write(f"\x1b[{colour}m")
    try:
        stream.write(text)
    finally:
        unfiltered(stream).write("\x1b[0m")


def _spelled(control: re.Match[str]) -> str:
    return control[0].encode("unicode_escape").decode()
