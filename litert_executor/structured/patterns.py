"""Regular expressions that can say whether a text may still grow into a match. llguidance runs them, byte by byte."""

import functools
import json
import re
from collections.abc import Mapping
from typing import Any, AnyStr

_UTF8_RANGES = ((0x80, 0x7FF), (0x800, 0xD7FF), (0xE000, 0xFFFF), (0x10000, 0x10FFFF))  # each has one length in bytes
_PYTHON_CLASSES = {r"\w": r"[\p{L}\p{N}_]", r"\W": r"[^\p{L}\p{N}_]", r"\D": r"\P{Nd}"}
_LONGEST_REASON = 300  # characters


class PatternError(Exception):
    """A pattern is not in Rust's syntax, or is too complex to follow."""


class Pattern:
    """Matches whole texts. It remembers the last text that it read, so use it from one thread at a time."""

    _OPENING = b""

    def __init__(self, grammar: str) -> None:
        """`grammar` is in llguidance's form."""
        from llguidance import LLMatcher, LLParserLimits  # not needed for free text

        self._matcher = LLMatcher(_byte_tokenizer(), grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        self._consumed = b""
        self._text, self._bytes = "", self._OPENING  # the last text that was encoded, and its bytes
        self._is_empty = "Unsatisfiable schema" in self._matcher.get_error()
        self._next_bytes(b"")

    @classmethod
    def of_regex(cls, regex: str) -> "Pattern":
        from llguidance import LLMatcher

        return cls(LLMatcher.grammar_from_regex(regex))

    def matches(self, text: str) -> bool:
        return self._seek(self._encoded(text)) and self._matcher.is_accepting()

    def has_next(self, text: str, low: int, high: int) -> bool:
        """Whether some match begins with `text`, and goes on with a code point from `low` to `high`."""
        prefix = self._encoded(text)
        next_bytes = self._next_bytes(prefix)
        if not next_bytes:
            return False
        for point in reversed(range(low, min(high, 0x7F) + 1)):  # letters first, since they need no escape
            spelling = self._ascii_spelling(point)
            if next_bytes >> spelling[0] & 1 and (len(spelling) == 1 or self._seek(prefix + spelling)):
                return True
        ranges = ((max(low, first), min(high, last)) for first, last in _UTF8_RANGES)
        return any(
            self._has_between(prefix, chr(first).encode(), chr(last).encode())
            for first, last in ranges
            if first <= last
        )

    def forced(self, text: str) -> str:
        """The characters that must follow `text`."""
        if not self._seek(self._encoded(text)) or self._matcher.is_stopped():
            return ""
        return self._matcher.compute_ff_bytes().decode(errors="ignore")

    def _encoded(self, text: str) -> bytes:
        """A text has nearly all in common with the last one, so only its end is encoded."""
        shared = _shared_start(text, self._text)
        kept = len(self._bytes) - len(self._spelled(self._text[shared:]))
        self._text, self._bytes = text, self._bytes[:kept] + self._spelled(text[shared:])
        return self._bytes

    def _spelled(self, text: str) -> bytes:
        return text.encode(errors="surrogatepass")

    def _ascii_spelling(self, point: int) -> bytes:
        return bytes([point])

    def _has_between(self, prefix: bytes, low: bytes, high: bytes) -> bool:
        """Whether some bytes from `low` to `high`, which have one length, can follow `prefix`."""
        if not low:
            return True
        next_bytes = self._next_bytes(prefix)
        for byte in range(low[0], high[0] + 1):
            rest_low = low[1:] if byte == low[0] else b"\x80" * len(low[1:])
            rest_high = high[1:] if byte == high[0] else b"\xbf" * len(high[1:])
            if next_bytes >> byte & 1 and self._has_between(prefix + bytes([byte]), rest_low, rest_high):
                return True
        return False

    def _next_bytes(self, prefix: bytes) -> int:
        """A bit for each byte that can follow `prefix`."""
        if not self._seek(prefix):
            return 0
        bits = self._matcher.compute_bitmask()
        self._check()
        return int.from_bytes(bits, "little")

    def _seek(self, prefix: bytes) -> bool:
        """Moves the matcher to the end of `prefix`, or as near as it can. Returns whether it got there."""
        if self._is_empty:
            return False
        if not prefix.startswith(self._consumed):
            shared = _shared_start(prefix, self._consumed)
            self._matcher.rollback(len(self._consumed) - shared)
            self._consumed = self._consumed[:shared]
        rest = prefix[len(self._consumed) :]
        if rest and not self._matcher.is_stopped():
            self._consumed += rest[: self._matcher.try_consume_tokens(list(rest))]
        self._check()
        return len(self._consumed) == len(prefix)

    def _check(self) -> None:
        if self._matcher.is_error():
            raise PatternError(" ".join(self._matcher.get_error().split())[:_LONGEST_REASON])


class StringPattern(Pattern):
    """The strings that fit a schema's `pattern`, `format` and lengths.

    llguidance reads each in one fixed JSON spelling, whichever the model wrote.
    """

    _OPENING = b'"'

    def __init__(self, schema: Mapping[str, Any]) -> None:
        super().__init__(json.dumps({"grammars": [{"json_schema": {"type": "string", **schema}}]}))

    def matches(self, text: str) -> bool:
        return bool(self._next_bytes(self._encoded(text)) >> ord('"') & 1)

    def forced(self, text: str) -> str:
        return re.split(r'["\\]', super().forced(text))[0]

    def _spelled(self, text: str) -> bytes:
        return super()._spelled(_quoted(text)[1:-1])

    def _ascii_spelling(self, point: int) -> bytes:
        return _ASCII_IN_JSON[point]


def with_classes(pattern: str, classes: Mapping[str, str] = _PYTHON_CLASSES) -> str:
    """Spells out classes such as \\w, which in a schema llguidance 1.9 takes for ASCII alone."""
    return re.sub(r"\\.", lambda escape: classes.get(escape[0], escape[0]), pattern, flags=re.DOTALL)


def _shared_start(one: AnyStr, other: AnyStr) -> int:
    """The length of a start that both have. It looks from the end, and may give up twice what it must."""
    length, step = min(len(one), len(other)), 1
    while not one.startswith(other[:length]):
        length, step = max(length - step, 0), 2 * step
    return length


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


_ASCII_IN_JSON = [_quoted(chr(point))[1:-1].encode() for point in range(0x80)]


@functools.cache
def _byte_tokenizer() -> Any:
    from llguidance import LLTokenizer

    return LLTokenizer("byte")
