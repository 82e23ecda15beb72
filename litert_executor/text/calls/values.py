"""Parsers of the values in calls that are not JSON. Each takes what its grammar allows."""

import abc
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

from litert_executor.structured.grammar import BLANKS, MOST_BLANKS
from litert_executor.structured.numbers import Numeral
from litert_executor.structured.python_syntax import AFTER_STRING, CallSyntax, LiteralSyntax

_BLANKS = re.compile(r"\s*")
_WORD = re.compile(r"[\w.+-]+")
_HEX = "[0-9a-fA-F]"
_NOT_SURROGATE = rf"(?![dD][89a-fA-F]){_HEX}{{4}}"
_ESCAPE = re.compile(
    rf"\\(?:(?P<pair>u[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}})"
    rf"|(?P<hex>x{_HEX}{{2}}|(?:u|U0000){_NOT_SURROGATE}|U00(?:0[1-9a-fA-F]|10){_HEX}{{4}})"
    r"|(?P<octal>[0-7]{1,3})|(?P<short>.))"
)
# An escaped backslash, or else an end of the text that may be an unfinished escape.
_OPEN_ESCAPE = re.compile(rf"(\\\\)|\\(?:u{_HEX}{{4}}\\)?[xuU]?{_HEX}{{0,7}}\Z")


class ValueReader(abc.ABC):
    """Parses a value that has JSON's brackets, commas and numbers. A subclass says how strings and keys are spelled.

    It raises ValueError on a value that is malformed or unfinished. If it `is_lenient`, it gives what came before.
    """

    ARRAY_BRACKETS: ClassVar[Sequence[str]] = LiteralSyntax.ARRAY_BRACKETS

    def __init__(self, text: str, position: int = 0, *, is_lenient: bool = False) -> None:
        self.text = text
        self.position = position
        self.is_lenient = is_lenient

    @abc.abstractmethod
    def string(self) -> str | None:
        """The string that comes next, or None if none does."""

    def key(self) -> str:
        key = self.string()
        if key is None:
            raise ValueError
        return key

    def value(self) -> Any:
        string = self.string()
        if string is not None:
            return string
        if self.skip("{"):
            return dict(self.until("}", self._member))
        for brackets in self.ARRAY_BRACKETS:
            if self.skip(brackets[0]):
                return self.until(brackets[1], self.value)
        word = self.match(_WORD)
        if word in LiteralSyntax.WORDS:
            return LiteralSyntax.WORDS[word].value
        numeral = Numeral.parse(word)
        if numeral is None or numeral.value() is None:
            raise ValueError
        return json.loads(word)

    def _member(self) -> tuple[str, Any]:
        key = self.key()
        self.expect(":")
        return key, self.value()

    def until(self, end: str, read: Callable[[], Any]) -> list[Any]:
        """The items of a list with commas, up to its closing bracket."""
        items: list[Any] = []
        try:
            while not self.skip(end):
                items.append(read())
                if not self.skip(","):
                    self.expect(end)
                    break
        except ValueError:
            if not self.is_lenient:
                raise
            self.position = len(self.text)
        return items

    def skip(self, mark: str) -> bool:
        """Skips blanks, and then `mark` if it is there. Returns whether it was."""
        self.match(_BLANKS)
        is_there = self.text.startswith(mark, self.position)
        if is_there:
            self.position += len(mark)
        return is_there

    def expect(self, mark: str) -> None:
        if not self.skip(mark):
            raise ValueError

    def match(self, pattern: re.Pattern[str]) -> str:
        found = pattern.match(self.text, self.position)
        if not found:
            raise ValueError
        self.position = found.end()
        return found[0]


class LiteralReader(ValueReader):
    """Parses what `LiteralSyntax` allows."""

    ESCAPES: ClassVar[Mapping[str, str]] = LiteralSyntax.ESCAPES
    QUOTES: ClassVar[Sequence[str]] = ("'", '"')
    AFTER_QUOTE = ""  # a pattern for what must follow a quote for that to close its string

    def string(self) -> str | None:
        quote = next(filter(self.skip, self.QUOTES), None)
        if quote is None:
            return None
        begin = self.position
        for found in re.compile(rf"\\.|({quote}){self.AFTER_QUOTE}").finditer(self.text, begin):
            if found[1]:
                self.position = found.end()
                return _ESCAPE.sub(self._unescaped, self.text[begin : found.start()])
        if not self.is_lenient:
            raise ValueError
        self.position = len(self.text)
        certain = _OPEN_ESCAPE.sub(r"\1", self.text[begin:].rstrip(BLANKS + quote))
        return _ESCAPE.sub(self._unescaped, certain)

    def _unescaped(self, escape: re.Match[str]) -> str:
        if escape["pair"]:
            return str(json.loads(f'"{escape[0]}"'))
        if escape["hex"]:
            return chr(int(escape["hex"][1:], 16))
        if escape["octal"]:
            return chr(int(escape["octal"], 8))
        return self.ESCAPES.get(escape["short"], escape[0])


class ArgumentReader(LiteralReader):
    """Parses the values that `CallSyntax` allows."""

    ARRAY_BRACKETS = CallSyntax.ARRAY_BRACKETS
    ESCAPES = CallSyntax.ESCAPES
    QUOTES = ("'''", '"""', "'", '"')
    AFTER_QUOTE = f"(?=[{BLANKS}]{{0,{MOST_BLANKS}}}[{re.escape(AFTER_STRING)}])"
