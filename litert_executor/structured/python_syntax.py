"""The grammar of a value as a Python literal. Templates mix such literals with JSON, so either spelling is taken."""

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar

from litert_executor.structured.containers import Frame, Goal, Shape
from litert_executor.structured.grammar import End, State, States, Then, blanks, end, literal, unless, unusual
from litert_executor.structured.nodes import Word
from litert_executor.structured.strings import LAST_POINT
from litert_executor.structured.syntax import (
    Characters,
    Done,
    JsonSyntax,
    StringSyntax,
    bare_key,
    characters,
    unicode_escape_ranges,
)

SHORT_ESCAPES = dict(zip("\\'\"abfnrtv", "\\'\"\a\b\f\n\r\t\v", strict=True))
AFTER_STRING = ",:)]}"  # one of these follows each string in a call, perhaps after blanks

_HEX_ESCAPE = re.compile(r"\\(?:x[0-9a-fA-F]{0,2}|U[0-9a-fA-F]{0,8})")  # or its start
_HEX_DIGITS = {"x": 2, "U": 8}
_OCTAL_DIGITS = "01234567"
_OCTAL_ESCAPE = re.compile(r"\\[0-7]{1,3}")
_UNLISTED_KEYWORD = re.compile(r"""[^\s'"()\[\]{},=][^\n(),=]*""")


def _any_of(options: str) -> States:
    """The grammar of one of these characters."""
    return [state for character in options for state in literal(character, end())]


class LiteralSyntax(JsonSyntax):
    """A value as JSON or Python's `repr` spells it, or as a mix of the two."""

    WORDS: ClassVar[Mapping[str, Word]] = {**JsonSyntax.WORDS, **{repr(word.value): word for word in Word}}
    ESCAPES: ClassVar[Mapping[str, str]] = {**SHORT_ESCAPES, "/": "/"}  # the last is JSON's alone
    HAS_TRAILING_COMMAS = True

    def string(self, goals: Sequence[Goal], done: Done, guess: Callable[[str], str] = lambda text: "") -> States:
        def quoted(quote: str) -> States:
            return literal(quote, lambda: self._after_quote(quote, goals, done, guess))

        return [*quoted("'"), *quoted('"')]

    def _after_quote(self, quote: str, goals: Sequence[Goal], done: Done, guess: Callable[[str], str]) -> States:
        """The grammar of the rest of a string that this quote has opened."""

        def ending(text: str, met: Sequence[Goal]) -> States:
            return literal(quote, lambda: done(text, met))

        syntax = _String(ending, guess=guess, quote=quote[0], escapes=self.ESCAPES, closing=self._closing(quote))
        return characters(syntax, goals)

    def _closing(self, quote: str) -> States | None:
        """What must follow a quotation mark for that to close its string. None if nothing must."""
        return None


class CallSyntax(LiteralSyntax):
    """The keyword arguments of a Python call. Their values may also be tuples, and have triple quotes.

    Some of LFM2.5's templates escape nothing, as in `'it's'`. So a quote closes a string only where the call can go on.
    """

    ESCAPES = SHORT_ESCAPES
    ARRAY_BRACKETS = ("[]", "()")

    def arguments(self, shapes: Sequence[Shape], then: Then) -> States:
        """The grammar of the arguments with their parentheses. The shapes are of objects."""
        return self.container("()", [Goal(shape) for shape in shapes], 0, lambda value, met: then())

    def key(self, frame: Frame, done: Done) -> States:
        return bare_key(frame, _UNLISTED_KEYWORD, done) if frame.depth == 1 else super().key(frame, done)

    def assignment(self, frame: Frame, value: States) -> States:
        return blanks(literal("=", lambda: blanks(value))) if frame.depth == 1 else super().assignment(frame, value)

    def _after_quote(self, quote: str, goals: Sequence[Goal], done: Done, guess: Callable[[str], str]) -> States:
        rest = super()._after_quote
        single = unless(rest(quote, goals, done, guess), literal(quote * 2, end()))
        triple = literal(quote * 2, lambda: rest(quote * 3, goals, done, guess))
        return [*single, *unusual(triple)]

    def _closing(self, quote: str) -> States:
        return literal(quote[1:], lambda: blanks(_any_of(AFTER_STRING)))


@dataclasses.dataclass(frozen=True, kw_only=True)
class _String(StringSyntax):
    """A string with Python's escapes. A backslash that begins none of them is itself, and so is a line break."""

    quote: str
    escapes: Mapping[str, str]
    closing: States | None  # as `LiteralSyntax._closing` gives it

    def step(self, string: Characters, character: str) -> States:
        if character == "\\":
            any_escape = _Escape(self.escapes, lambda low, high: True, lambda character: [End()])
            as_itself = unless(string.extended(character), [any_escape, *_any_of(_OCTAL_DIGITS)])
            return [_Escape(self.escapes, string.allows_range, string.extended), *as_itself]
        if character == self.quote:
            return [] if self.closing is None else unusual(unless(string.extended(character), self.closing))
        return string.extended(character)

    def spelled(self, text: str) -> str:
        return text.replace("\\", "\\\\").replace(self.quote, "\\" + self.quote).replace("\n", "\\n")


@dataclasses.dataclass(slots=True)
class _Escape(State):
    """An escape that has begun with `written`."""

    short: Mapping[str, str]
    allows: Callable[[int, int], bool]  # whether it may stand for a code point within these bounds
    then: Callable[[str], States]  # the states after it, given the character that it stands for
    written: str = "\\"

    def step(self, character: str) -> States:
        if self.written == "\\" and character in self.short:
            return self.then(self.short[character])
        longer = _Escape(self.short, self.allows, self.then, self.written + character)
        if _OCTAL_ESCAPE.fullmatch(longer.written):
            return longer._octal()
        ranges = unicode_escape_ranges(longer.written) or _hex_escape_ranges(longer.written)
        if len(ranges) == 1 and ranges[0][0] == ranges[0][1]:
            return self.then(chr(ranges[0][0]))
        return [longer] if any(self.allows(*points) for points in ranges) else []

    def _octal(self) -> States:
        """The states after some octal digits. Fewer than three are an escape only if no other follows."""
        digits = self.written[1:]
        following = self.then(chr(int(digits, 8)))
        if len(digits) == 3:
            return following
        lengths = range(len(digits) + 1, 4)
        may_grow = any(self.allows(*(int(digits.ljust(length, digit), 8) for digit in "07")) for length in lengths)
        return [*([self] if may_grow else []), *unless(following, _any_of(_OCTAL_DIGITS))]

    @property
    def is_plain(self) -> bool:
        return False


def _hex_escape_ranges(escape: str) -> list[tuple[int, int]]:
    r"""The ranges of the characters that a \x or a \U can still become. Surrogates are no characters."""
    if not _HEX_ESCAPE.fullmatch(escape):
        return []
    low, high = (int(escape[2:].ljust(_HEX_DIGITS[escape[1]], digit), 16) for digit in "0f")
    ranges = [(low, min(high, 0xD7FF)), (max(low, 0xE000), min(high, LAST_POINT))]
    return [(first, last) for first, last in ranges if first <= last]
