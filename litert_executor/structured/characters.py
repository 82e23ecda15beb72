"""The grammar of a string's characters, with or without JSON's escapes."""

import dataclasses
import json
import os
import re
from collections.abc import Callable, Sequence

from litert_executor.structured.grammar import State, States, Then
from litert_executor.structured.strings import LAST_POINT, Strings
from litert_executor.structured.values import Goal

_SHORT_ESCAPE = re.compile(r'\\["\\/bfnrt]')
_OPEN_ESCAPE = re.compile(r"\\u(?:[0-9a-fA-F]{0,4}|[dD][89abAB][0-9a-fA-F]{2}\\(?:u[0-9a-fA-F]{0,4})?)")


@dataclasses.dataclass(frozen=True)
class StringSyntax:
    ending: Callable[[str, Sequence[Goal]], States]  # what may follow a whole string, which has met these goals
    is_json: bool = False
    is_spellable: Callable[[str], bool] = lambda text: True  # is asked about each start of a string
    guess: Callable[[str], str] = lambda text: ""  # the likeliest string with a given start


def characters(syntax: StringSyntax, goals: Sequence[Goal], text: str = "") -> States:
    """The states after the first characters of a string. The goals' shapes are `Strings`."""
    growing = [goal for goal in goals if goal.shape.continues(text, 0, LAST_POINT, goal.taken)]
    met = [goal for goal in goals if goal.is_met_by(text)]
    states: list[State] = [_Characters(syntax, growing, text)] if growing else []
    return [*states, *syntax.ending(text, met)] if met else states


def whole_text(strings: Strings, then: Then) -> States:
    """The grammar of any of these strings, with no quotes and no escapes."""
    return characters(StringSyntax(lambda text, met: then()), [Goal(strings)])


@dataclasses.dataclass(slots=True)
class _Characters(State):
    syntax: StringSyntax
    goals: Sequence[Goal]
    text: str

    def step(self, character: str) -> States:
        if self.syntax.is_json and character == "\\":
            return [_Escape(self, character)]
        if self.syntax.is_json and (character == '"' or character < " "):
            return []
        return self.extended(character)

    def extended(self, character: str) -> States:
        text = self.text + character
        return characters(self.syntax, self.goals, text) if self.syntax.is_spellable(text) else []

    def takes_any(self, low: int, high: int) -> bool:
        return any(goal.shape.continues(self.text, low, high, goal.taken) for goal in self.goals)

    def hint(self) -> str:
        forced = os.path.commonprefix([goal.shape.forced(self.text) for goal in self.goals])  # noqa: RUF071
        likely = forced or self.syntax.guess(self.text)[len(self.text) :]
        return json.dumps(likely, ensure_ascii=False)[1:-1] if self.syntax.is_json else likely


@dataclasses.dataclass(slots=True)
class _Escape(State):
    """An escape that has begun. It is allowed as long as it can become a character that the string may have."""

    string: _Characters
    written: str

    def step(self, character: str) -> States:
        written = self.written + character
        if _SHORT_ESCAPE.fullmatch(written):
            return self.string.extended(json.loads(f'"{written}"'))
        ranges = _code_points(written) if _OPEN_ESCAPE.fullmatch(written) else []
        if ranges and ranges[0][0] == ranges[0][1]:
            return self.string.extended(chr(ranges[0][0]))
        return [_Escape(self.string, written)] if any(self.string.takes_any(*one) for one in ranges) else []

    @property
    def is_plain(self) -> bool:
        return any(goal.shape.is_free for goal in self.string.goals)


def _code_points(escape: str) -> list[tuple[int, int]]:
    """The ranges of the characters that an escape of one UTF-16 unit, or of a surrogate pair, can still become."""
    low, high = _units(escape[2:6])
    ranges = [(low, min(high, 0xD7FF)), (max(low, 0xE000), high)]
    first_low, first_high = max(low, 0xD800), min(high, 0xDBFF)
    second_low, second_high = _units(escape[8:])
    second_low, second_high = max(second_low, 0xDC00), min(second_high, 0xDFFF)
    if first_low <= first_high and second_low <= second_high:
        ranges.append((_paired(first_low, second_low), _paired(first_high, second_high)))
    return [(first, last) for first, last in ranges if first <= last]


def _units(digits: str) -> tuple[int, int]:
    return int(digits.ljust(4, "0"), 16), int(digits.ljust(4, "f"), 16)


def _paired(first: int, second: int) -> int:
    return 0x10000 + (first - 0xD800) * 0x400 + second - 0xDC00
