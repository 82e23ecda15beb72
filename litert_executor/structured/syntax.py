"""The grammar of a value's text, in JSON or in a syntax like it."""

import dataclasses
import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar

from litert_executor.structured.containers import Arrays, Frame, Goal, Objects, Shape, distinct
from litert_executor.structured.grammar import State, States, Then, blanks, literal
from litert_executor.structured.nodes import Key, Value, Word
from litert_executor.structured.numbers import Numbers, Numeral
from litert_executor.structured.strings import LAST_POINT, Strings

Done = Callable[[Value, Sequence[Goal]], States]  # makes the states that follow a value, given the goals that it met

_MOST_NESTING = 128  # JSON parsers refuse much more
_SHORT_ESCAPE = re.compile(r'\\["\\/bfnrt]')
_OPEN_ESCAPE = re.compile(r"\\u(?:[0-9a-fA-F]{0,4}|[dD][89abAB][0-9a-fA-F]{2}\\(?:u[0-9a-fA-F]{0,4})?)")


class JsonSyntax:
    """JSON with any blanks, any escapes and any order of keys. A subclass may spell strings and keys otherwise."""

    WORDS: ClassVar[Mapping[str, Word]] = {"true": Word.TRUE, "false": Word.FALSE, "null": Word.NULL}
    SPACE = " "  # what is usual after a comma or a colon

    def value(self, shapes: Sequence[Shape], then: Then) -> States:
        """The grammar of any value of these shapes."""
        return self._value([Goal(shape) for shape in shapes], 0, lambda value, met: then())

    def string(self, goals: Sequence[Goal], done: Done, guess: Callable[[str], str] = lambda text: "") -> States:
        """The grammar of a string with its quotes. `guess` is as in `StringSyntax`."""

        def ending(text: str, met: Sequence[Goal]) -> States:
            return literal('"', lambda: done(text, met))

        return literal('"', lambda: characters(StringSyntax(ending, is_json=True, guess=guess), goals))

    def key(self, frame: Frame, done: Done) -> States:
        """The grammar of an object's next key."""
        return self.string(frame.key_goals, done, frame.likely_key)

    def _value(self, goals: Sequence[Goal], depth: int, done: Done) -> States:
        def of_kind(kind: type) -> list[Goal]:
            return [goal for goal in goals if isinstance(goal.shape, kind)]

        states: list[State] = []
        if of_kind(Strings):
            states += self.string(of_kind(Strings), done)
        if of_kind(Numbers):
            states.append(_Number(of_kind(Numbers), done))
        for spelling, word in self.WORDS.items():
            states += self._word(spelling, word, [goal for goal in goals if goal.is_met_by(word)], done)
        if of_kind(Arrays) and depth < _MOST_NESTING:
            states += literal("[", lambda: self._members(Frame.opened(of_kind(Arrays), depth + 1), done))
        if of_kind(Objects) and depth < _MOST_NESTING:
            states += literal("{", lambda: self._members(Frame.opened(of_kind(Objects), depth + 1), done))
        return states

    def _word(self, spelling: str, word: Word, met: Sequence[Goal], done: Done) -> States:
        return literal(spelling, lambda: done(word, met)) if met else []

    def _members(self, frame: Frame, done: Done) -> States:
        """What may follow a bracket or a member: the next member, or the closing bracket."""
        member = self._member(frame, done)
        states = list(literal(",", lambda: blanks(member, self.SPACE)) if member and frame.members else member)
        met = frame.closing_goals()
        if met:
            states += literal("]" if frame.is_array else "}", lambda: done(frame.value(), met))
        return blanks(states)

    def _member(self, frame: Frame, done: Done) -> States:
        def after_key(key: Value, met: Sequence[Goal]) -> States:
            assert isinstance(key, str)
            value = self._member_value(frame, key, done)
            return blanks(literal(":", lambda: blanks(value, self.SPACE))) if value else []

        if frame.is_array:
            return self._member_value(frame, len(frame.members), done)
        return self.key(frame, after_key) if frame.key_goals else []

    def _member_value(self, frame: Frame, key: Key, done: Done) -> States:
        by_outer = frame.member_goals(key)

        def after_value(value: Value, met: Sequence[Goal]) -> States:
            reached = set(met)
            still_open = [outer for outer, goals in by_outer.items() if not reached.isdisjoint(goals)]
            return self._members(frame.with_member(key, value, still_open), done)

        return self._value(distinct(by_outer.values()), frame.depth, after_value)


@dataclasses.dataclass(slots=True)
class _Number(State):
    """A number that has begun with `text`."""

    goals: Sequence[Goal]
    done: Done
    text: str = ""
    numeral: Numeral = Numeral(sign=1, whole=None, fraction=None, exponent=None)  # `text`, parsed
    is_integer: bool = False  # whether only integers were allowed when its decimal point came

    def step(self, character: str) -> States:
        text = self.text + character
        numeral = Numeral.parse(text)
        if numeral is None:
            return []
        value = numeral.value()
        growing = [goal for goal in self.goals if goal.shape.continues(numeral, goal.excluded)]
        met = [goal for goal in self.goals if goal.is_met_by(value)]
        if not growing:
            return []
        is_integer = all(goal.shape.is_integer for goal in growing) if character == "." else self.is_integer
        number = _Number(growing, self.done, text, numeral, is_integer)
        return [number, *self.done(value, met)] if met else [number]

    def normal_form(self, character: str) -> str | None:
        return "" if self.is_integer and "e" not in self.text.lower() else None

    def likely_text(self) -> str:
        """The shortest exponent, for a number that cannot do without one."""
        numeral = self.numeral
        if not numeral.whole or self._fits_plainly():
            return ""
        exponents = (goal.shape.first_exponent(numeral, goal.excluded) for goal in self.goals)
        exponent = next(filter(None, exponents), None)
        if exponent is None:
            return ""
        if numeral.exponent is not None:
            return exponent.removeprefix(numeral.exponent)
        return f"0e{exponent}" if numeral.fraction == "" else f"e{exponent}"

    @property
    def is_plain(self) -> bool:
        is_padded = self.text.endswith("00") or all(goal.shape.has_only_integers for goal in self.goals)
        return not self.text or (self._fits_plainly() and not (is_padded and "." in self.text))

    def _fits_plainly(self) -> bool:
        return any(goal.shape.continues(self.numeral, goal.excluded, plainly=True) for goal in self.goals)


@dataclasses.dataclass(frozen=True)
class StringSyntax:
    """How a string is spelled after its opening quote, if it has one."""

    ending: Callable[[str, Sequence[Goal]], States]  # the states after a whole string, given the goals it met
    is_json: bool = False  # whether it has JSON's escapes
    is_spellable: Callable[[str], bool] = lambda text: True  # is called with each prefix of a string
    guess: Callable[[str], str] = lambda text: ""  # the likeliest string with a given start


def characters(syntax: StringSyntax, goals: Sequence[Goal], text: str = "") -> States:
    """The states after the first characters of a string. The goals' shapes are `Strings`."""
    growing = [goal for goal in goals if goal.shape.continues(text, 0, LAST_POINT, goal.excluded)]
    met = [goal for goal in goals if goal.is_met_by(text)]
    states: list[State] = [_Characters(syntax, growing, text)] if growing else []
    return [*states, *syntax.ending(text, met)] if met else states


def whole_text(strings: Strings, then: Then) -> States:
    """The grammar of any of these strings, with no quotes and no escapes."""
    return characters(StringSyntax(lambda text, met: then()), [Goal(strings)])


@dataclasses.dataclass(slots=True)
class _Characters(State):
    """A string that has begun with `text`, and may go on."""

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

    def allows_range(self, low: int, high: int) -> bool:
        return any(goal.shape.continues(self.text, low, high, goal.excluded) for goal in self.goals)

    def likely_text(self) -> str:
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
        return [_Escape(self.string, written)] if any(self.string.allows_range(*points) for points in ranges) else []

    @property
    def is_plain(self) -> bool:
        return any(goal.shape.is_free for goal in self.string.goals)


def _code_points(escape: str) -> list[tuple[int, int]]:
    """The ranges of the characters that an escape of one UTF-16 unit, or of a surrogate pair, can still become."""
    ranges = [_units(escape[2:6], 0, 0xD7FF), _units(escape[2:6], 0xE000, 0xFFFF)]
    first_low, first_high = _units(escape[2:6], 0xD800, 0xDBFF)
    second_low, second_high = _units(escape[8:], 0xDC00, 0xDFFF)
    if first_low <= first_high and second_low <= second_high:
        ranges.append((_paired(first_low, second_low), _paired(first_high, second_high)))
    return [(first, last) for first, last in ranges if first <= last]


def _units(digits: str, low: int, high: int) -> tuple[int, int]:
    """The first and the last UTF-16 unit from `low` to `high` that begins with these hex digits."""
    return max(int(digits.ljust(4, "0"), 16), low), min(int(digits.ljust(4, "f"), 16), high)


def _paired(first: int, second: int) -> int:
    """The code point of a surrogate pair."""
    return 0x10000 + (first - 0xD800) * 0x400 + second - 0xDC00
