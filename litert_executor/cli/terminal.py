"""What the commands show: replies, progress bars, and a filter that keeps control characters off a terminal.

A reply or a file's name could otherwise give the terminal commands. The filter is on the streams themselves, so it
covers every command, error and warning. A pipe gets the text as it is.
"""

import contextlib
import itertools
import os
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

from litert_executor.engine.results import Piece, Result

_CONTROL_CHARACTER = re.compile(r"\r(?!\n)|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")
_CURSOR_MOVEMENT = re.compile(r"\r|(\x1b\[A)+\Z")  # how tqdm begins a write: back to the line's start, or lines up
_ANSI_COLOURS = {"mtp": 32, "context": 36, "recycled": 35, "lookahead": 33, "grammar": 34}  # by drafter
_OTHER_COLOUR = 31
_FINISH_NOTES = {"length": " Ended by --max-tokens.", "context": " Ended because the context is full."}
_NATIVE_DESCRIPTORS = (1, 2)
_SHORT_PROMPT = 256  # tokens; its prefill gets no bar


class _FilteredStream:
    """A text stream that spells out control characters."""

    def __init__(self, stream: TextIO, *, allows_progress_bars: bool) -> None:
        self.unfiltered = stream
        self._allows_progress_bars = allows_progress_bars

    def write(self, text: str) -> int:
        movement = _CURSOR_MOVEMENT.match(text) if self._allows_progress_bars else None
        start = movement.end() if movement else 0
        escaped = _CONTROL_CHARACTER.sub(lambda found: found[0].encode("unicode_escape").decode(), text[start:])
        self.unfiltered.write(text[:start] + escaped)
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
            setattr(sys, name, _FilteredStream(stream, allows_progress_bars=name == "stderr"))
            os.environ["PYTHON_COLORS"] = "0"  # or the colours in newer Pythons' help would be spelled out


def unfiltered(stream: Any) -> TextIO:
    """The stream behind the filter, for our own escape sequences."""
    return stream.unfiltered if isinstance(stream, _FilteredStream) else stream


def separate_python_output() -> None:
    """Moves Python's stdout and stderr to descriptors of their own, so that native libraries alone can be silenced.

    Only the command may do this, because it owns its process.
    """
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if stream is getattr(sys, f"__{name}__"):
            buffering = 1 if stream.line_buffering or stream.write_through else -1
            setattr(sys, name, os.fdopen(os.dup(stream.fileno()), "w", buffering, stream.encoding, stream.errors))


def silence_native_output() -> None:
    """Drops what native libraries print from now on. The GPU accelerator and the emulator have no switch for it."""
    with Path(os.devnull).open("wb") as nowhere:
        for descriptor in _NATIVE_DESCRIPTORS:
            os.dup2(nowhere.fileno(), descriptor)


@contextlib.contextmanager
def quiet_load(*, is_verbose: bool) -> Iterator[None]:
    """Hides the line with which XNNPACK announces itself. What a later crash prints is still seen."""
    originals = {descriptor: os.dup(descriptor) for descriptor in _NATIVE_DESCRIPTORS}
    try:
        if not is_verbose:
            silence_native_output()
        yield
    finally:
        for descriptor, original in originals.items():
            os.dup2(original, descriptor)
            os.close(original)


class PrefillBar:
    """A progress bar for `Engine.on_prefill`. It shows only at a terminal, and is wiped before the answer starts."""

    def __init__(self) -> None:
        self._bar: Any = None

    def __call__(self, chunk_tokens: int, tokens_left: int) -> None:
        tokens = chunk_tokens + tokens_left
        if self._bar is not None and self._bar.total - self._bar.n != tokens:  # the last prefill was interrupted
            self._close()
        if self._bar is None and tokens > _SHORT_PROMPT and sys.stderr.isatty():
            from tqdm import tqdm  # slow to import

            self._bar = tqdm(desc="Prefill", total=tokens, unit=" tokens", leave=False)
        if self._bar is not None:
            self._bar.update(chunk_tokens)
            if not tokens_left:
                self._close()

    def _close(self) -> None:
        self._bar.close()
        self._bar = None


def show_reply(pieces: Iterable[Piece], *, show_drafts: bool) -> None:
    """Streams a reply to stdout, and its figures to stderr. `show_drafts` colours each token by its drafter."""
    drafters: set[str | None] = set()
    for piece in pieces:
        if show_drafts:
            drafters.update(piece.drafted_by)
            characters = zip(piece.text, piece.drafted_by, strict=False)
            for drafter, run in itertools.groupby(characters, key=lambda pair: pair[1]):
                _write_coloured(sys.stdout, "".join(character for character, _ in run), drafter)
        else:
            sys.stdout.write(piece.text)
        print(end="\n" if piece.result else "", flush=True)
        if piece.result:
            print(_summary(piece.result), file=sys.stderr)
    if show_drafts:
        _write_legend(sorted(filter(None, drafters)))


def counted(count: int, noun: str) -> str:
    """A number with its noun, such as "1 token" or "2 tokens"."""
    return f"{count} {noun}{'' if count == 1 else 's'}"


def _write_coloured(stream: TextIO, text: str, drafter: str | None) -> None:
    if drafter is None:
        stream.write(text)
        return
    unfiltered(stream).write(f"\x1b[{_ANSI_COLOURS.get(drafter, _OTHER_COLOUR)}m")
    try:
        stream.write(text)
    finally:
        unfiltered(stream).write("\x1b[0m")


def _write_legend(drafters: list[str]) -> None:
    for index, drafter in enumerate(drafters):
        sys.stderr.write(", " if index else "Drafted by ")
        _write_coloured(sys.stderr, drafter, drafter)
    print(". Plain text was not drafted." if drafters else "No text came from drafts.", file=sys.stderr)


def _summary(result: Result) -> str:
    stats = result.stats
    answer = f"{counted(len(result.tokens), 'token')} on the {stats.accelerator.upper()}"
    if stats.decode_passes:
        answer += f": {stats.tokens_per_second:.1f} tokens per second, {stats.tokens_per_pass:.2f} tokens per pass"
    prompt = counted(len(result.prompt_tokens), "token")
    note = _FINISH_NOTES.get(result.finish_reason, "")
    return f"{answer}. First token after {stats.prefill_seconds:.2f} s, from a prompt of {prompt}.{note}"
