"""Sets of strings, which can say whether the start of a string can still be finished.

llguidance runs the regular expressions, byte by byte.
"""

import bisect
import dataclasses
import functools
import itertools
import json
import math
import os
import re
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, AnyStr

LAST_POINT = sys.maxunicode
_UTF8_RANGES = ((0x80, 0x7FF), (0x800, 0xD7FF), (0xE000, 0xFFFF), (0x10000, 0x10FFFF))  # each has one length in bytes
_PYTHON_CLASSES = {r"\w": r"[\p{L}\p{N}_]", r"\W": r"[^\p{L}\p{N}_]", r"\D": r"\P{Nd}"}
_LONGEST_REASON = 300  # characters


def _json_escaped(text: str) -> str:
    """A string as llguidance spells it in JSON, without the quotes."""
    return json.dumps(text, ensure_ascii=False)[1:-1].replace("\x7f", "\\u007f")


class PatternError(Exception):
    """A pattern is not in Rust's syntax, or is too complex to follow."""


class Pattern:
    """A regular expression for a whole text. It keeps its place in the last text, so it is not thread-safe."""

    _OPENING = b""
    _ASCII_SPELLINGS = tuple(bytes([point]) for point in range(0x80))

    def __init__(self, grammar: str) -> None:
        """`grammar` is in llguidance's form."""
        from llguidance import LLMatcher, LLParserLimits  # not needed for free text

        self._matcher = LLMatcher(_byte_tokenizer(), grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        self._consumed = b""  # by the matcher
        self._last_text = ""
        self._last_bytes = self._OPENING
        self._is_empty = "Unsatisfiable schema" in self._matcher.get_error()
        self._next_bytes(b"")  # raises if the grammar is not valid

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
            spelling = self._ASCII_SPELLINGS[point]
            if (next_bytes >> spelling[0]) & 1 and (len(spelling) == 1 or self._seek(prefix + spelling)):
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
        """The bytes that the matcher reads for a text. Only the end that differs from the last text is encoded."""
        shared = _common_prefix_length(text, self._last_text)
        kept = len(self._last_bytes) - len(self._spelled(self._last_text[shared:]))
        self._last_bytes = self._last_bytes[:kept] + self._spelled(text[shared:])
        self._last_text = text
        return self._last_bytes

    def _spelled(self, text: str) -> bytes:
        return text.encode(errors="surrogatepass")

    def _has_between(self, prefix: bytes, low: bytes, high: bytes) -> bool:
        """Whether some bytes from `low` to `high`, which have one length, can follow `prefix`."""
        if not low:
            return True
        next_bytes = self._next_bytes(prefix)
        for byte in range(low[0], high[0] + 1):
            rest_low = low[1:] if byte == low[0] else b"\x80" * len(low[1:])
            rest_high = high[1:] if byte == high[0] else b"\xbf" * len(high[1:])
            if (next_bytes >> byte) & 1 and self._has_between(prefix + bytes([byte]), rest_low, rest_high):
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
            shared = _common_prefix_length(prefix, self._consumed)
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
    _ASCII_SPELLINGS = tuple(_json_escaped(chr(point)).encode() for point in range(0x80))

    def __init__(self, schema: Mapping[str, Any]) -> None:
        super().__init__(json.dumps({"grammars": [{"json_schema": {"type": "string", **schema}}]}))

    def matches(self, text: str) -> bool:
        return bool(self._next_bytes(self._encoded(text)) & (1 << ord('"')))  # whether the closing quote can follow

    def forced(self, text: str) -> str:
        return re.split(r'["\\]', super().forced(text))[0]

    def _spelled(self, text: str) -> bytes:
        return super()._spelled(_json_escaped(text))


def with_classes(pattern: str, classes: Mapping[str, str] = _PYTHON_CLASSES) -> str:
    """Spells out classes such as \\w, which in a schema llguidance 1.9 takes for ASCII alone."""
    return re.sub(r"\\.", lambda escape: classes.get(escape[0], escape[0]), pattern, flags=re.DOTALL)


def _common_prefix_length(one: AnyStr, other: AnyStr) -> int:
    """The length of a common prefix. It backs off from the end in growing steps, so it may not find the longest."""
    length = min(len(one), len(other))
    step = 1
    while not one.startswith(other[:length]):
        length = max(length - step, 0)
        step *= 2
    return length


@functools.cache
def _byte_tokenizer() -> Any:
    from llguidance import LLTokenizer

    return LLTokenizer("byte")


class Strings:
    """The strings that are among some constants, match a pattern and have a length within bounds."""

    def __init__(
        self,
        constants: Iterable[str] | None = None,
        pattern: Pattern | None = None,
        shortest: int = 0,
        longest: float = math.inf,
    ) -> None:
        """A `pattern` must enforce the two lengths itself."""
        self._pattern = pattern
        self._shortest = shortest
        self._longest = longest
        self.constants: list[str] | None = None
        if constants is not None:
            self._constant_set = set(filter(self.contains, constants))
            self.constants = sorted(self._constant_set)

    @property
    def is_free(self) -> bool:
        """Whether its strings may have any characters."""
        return self.constants is None and self._pattern is None

    def contains(self, value: object) -> bool:
        if not isinstance(value, str):
            return False
        if self.constants is not None:
            return value in self._constant_set
        if self._pattern:
            return self._pattern.matches(value)
        return self._shortest <= len(value) <= self._longest

    def has_value(self, excluded: Collection[object]) -> bool:
        """Whether it has a string that is not among `excluded`."""
        return (self.contains("") and "" not in excluded) or self.continues("", 0, LAST_POINT, excluded)

    def continues(self, text: str, low: int, high: int, excluded: Collection[object]) -> bool:
        """Whether a string that is not `excluded` begins with `text` and a code point from `low` to `high`."""
        if self.constants is not None:
            indices = _prefix_range(self.constants, text + chr(low), text + chr(high))
            return any(self.constants[index] not in excluded for index in indices)
        if not excluded or (self.is_free and self._longest == math.inf):
            return self._has_next(text, low, high)
        # Walk the trie of the excluded strings, until a string of this set branches off it.
        stack = [(text, low, high, [value for value in excluded if isinstance(value, str)])]
        while stack:
            text, low, high, rivals = stack.pop()
            rivals = [rival for rival in rivals if rival.startswith(text) and rival != text]
            points = sorted(point for point in {ord(rival[len(text)]) for rival in rivals} if low <= point <= high)
            gaps = itertools.pairwise([low - 1, *points, high + 1])
            if any(self._has_next(text, below + 1, above - 1) for below, above in gaps if above - below > 1):
                return True
            for longer in (text + chr(point) for point in points if self._has_next(text, point, point)):
                if longer not in excluded and self.contains(longer):
                    return True
                stack.append((longer, 0, LAST_POINT, rivals))
        return False

    def forced(self, text: str) -> str:
        """The characters that must follow `text`."""
        if self.constants is None:
            return self._pattern.forced(text) if self._pattern else ""
        indices = _prefix_range(self.constants, text, text)
        first_and_last = [self.constants[indices[0]], self.constants[indices[-1]]] if indices else []
        return os.path.commonprefix(first_and_last)[len(text) :]  # noqa: RUF071

    def _has_next(self, text: str, low: int, high: int) -> bool:
        if self._pattern:
            return self._pattern.has_next(text, low, high)
        return len(text) < self._longest and self._shortest <= self._longest


def _prefix_range(ordered: Sequence[str], first: str, last: str) -> range:
    """The indices of the sorted strings whose prefixes lie from `first` to `last`, which have one length."""
    begin = bisect.bisect_left(ordered, first)
    return range(begin, bisect.bisect_right(ordered, last, begin, key=lambda string: string[: len(last)]))


@dataclasses.dataclass(frozen=True, eq=False)
class Remainder:
    """A set of strings without those that match some patterns."""

    strings: Strings
    banned: Sequence[Strings]
    is_free = False

    def contains(self, value: object) -> bool:
        return self.strings.contains(value) and not any(banned.contains(value) for banned in self.banned)

    def has_value(self, excluded: Collection[object]) -> bool:
        return (self.contains("") and "" not in excluded) or self.continues("", 0, LAST_POINT, excluded)

    def continues(self, text: str, low: int, high: int, excluded: Collection[object]) -> bool:
        """As `Strings.continues`. A pattern that bans a text with three unlike endings is assumed to ban them all."""
        is_banned = any(all(banned.contains(text + ending) for ending in ("a", "0", "~é")) for banned in self.banned)
        return not is_banned and self.strings.continues(text, low, high, excluded)

    def forced(self, text: str) -> str:
        return self.strings.forced(text)
