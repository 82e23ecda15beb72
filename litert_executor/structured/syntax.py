"""The grammar of a value's text, in JSON or in a syntax like it."""

import dataclasses
import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar

from litert_executor.structured.containers import Arrays, Frame, Goal, Objects, Shape, distinct
from litert_executor.structured.grammar import State, States, Then, blanks, literal, unusual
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
    ARRAY_BRACKETS: ClassVar[Sequence[str]] = ("[]",)
    HAS_TRAILING_COMMAS = False

    def value(self, shapes: Sequence[Shape], then: Then) -> States:
        """The grammar of any value of these shapes."""
        return self._value([Goal(shape) for shape in shapes], 0, lambda value, met: then())

    def string(self, goals: Sequence[Goal], done: Done, guess: Callable[[str], str] = lambda text: "") -> States:
        """The grammar of a string with its quotes. `guess` is as in `StringSyntax`."""

        def ending(text: str, met: Sequence[Goal]) -> States:
            return literal('"', lambda: done(text, met))

        return literal('"', lambda: characters(_JsonString(ending, guess=guess), goals))

    def key(self, frame: Frame, done: Done) -> States:
        """The grammar of an object's next key."""
        return self.string(frame.key_goals, done, frame.likely_key)

    def assignment(self, frame: Frame, value: States) -> States:
        """The grammar of what follows a key."""
        return blanks(literal(":", lambda: blanks(value, self.SPACE)))

    def container(self, brackets: str, goals: Sequence[Goal], depth: int, done: Done) -> States:
        """The grammar of an array or an object between these two brackets."""
        opening, closing = brackets[0], brackets[1]
        return literal(opening, lambda: self._members(Frame.opened(goals, depth + 1), closing, done))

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
            usual, *others = (self.container(pair, of_kind(Arrays), depth, done) for pair in self.ARRAY_BRACKETS)
            states += [*usual, *(state for other in others for state in unusual(other))]
        if of_kind(Objects) and depth < _MOST_NESTING:
            states += self.container("{}", of_kind(Objects), depth, done)
        return states

    def _word(self, spelling: str, word: Word, met: Sequence[Goal], done: Done) -> States:
        return literal(spelling, lambda: done(word, met)) if met else []

    def _members(self, frame: Frame, closing: str, done: Done) -> States:
        """What may follow a bracket or a member: the next member, or the closing bracket."""
        member = self._member(frame, closing, done)
        met = frame.closing_goals()
        ending = literal(closing, lambda: done(frame.value(), met)) if met else []
        if not frame.members:
            return blanks([*member, *ending])
        return blanks([*self.comma(member, ending), *ending])

    def comma(self, member: States, ending: States) -> States:
        """The grammar of a comma with what follows it: the next member or, if that is allowed, the list's ending."""
        trailing = unusual(ending) if self.HAS_TRAILING_COMMAS else []
        if member:
            return literal(",", lambda: blanks([*member, *trailing], self.SPACE))
        return unusual(literal(",", lambda: blanks(ending))) if trailing else []

    def _member(self, frame: Frame, closing: str, done: Done) -> States:
        def after_key(key: Value, met: Sequence[Goal]) -> States:
            assert isinstance(key, str)
            value = self._member_value(frame, key, closing, done)
            return self.assignment(frame, value) if value else []

        if frame.is_array:
            return self._member_value(frame, len(frame.members), closing, done)
        return self.key(frame, after_key) if frame.key_goals else []

    def _member_value(self, frame: Frame, key: Key, closing: str, done: Done) -> States:
        by_outer = frame.member_goals(key)

        def after_value(value: Value, met: Sequence[Goal]) -> States:
            reached = set(met)
            still_open = [outer for outer, goals in by_outer.items() if not reached.isdisjoint(goals)]
            return self._members(frame.with_member(key, value, still_open), closing, done)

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
    """How a string is spelled after its opening quote, if it has one. A subclass may have escapes."""

    ending: Callable[[str, Sequence[Goal]], States]  # the states after a whole string, given the goals it met
    is_spellable: Callable[[str], bool] = lambda text: True  # is called with each prefix of a string
    guess: Callable[[str], str] = lambda text: ""  # the likeliest string with a given start

    def step(self, string: "Characters", character: str) -> States:
        """The states after one more character of the string's spelling."""
        return string.extended(character)

    def spelled(self, text: str) -> str:
        """The usual spelling of a part of a string."""
        return text


class _JsonString(StringSyntax):
    def step(self, string: "Characters", character: str) -> States:
        if character == "\\":
            return [_Escape(string, character)]
        return [] if character == '"' or character < " " else string.extended(character)

    def spelled(self, text: str) -> str:
        return json.dumps(text, ensure_ascii=False)[1:-1]


def characters(syntax: StringSyntax, goals: Sequence[Goal], text: str = "") -> States:
    """The states after the first characters of a string. The goals' shapes are `Strings`."""
    growing = [goal for goal in goals if goal.shape.continues(text, 0, LAST_POINT, goal.excluded)]
    met = [goal for goal in goals if goal.is_met_by(text)]
    states: list[State] = [Characters(syntax, growing, text)] if growing else []
    return [*states, *syntax.ending(text, met)] if met else states


def whole_text(strings: Strings, then: Then) -> States:
    """The grammar of any of these strings, with no quotes and no escapes."""
    return characters(StringSyntax(lambda text, met: then()), [Goal(strings)])


def bare_key(frame: Frame, unlisted: re.Pattern[str], done: Done) -> States:
    """The grammar of an object's next key, with no quotes. One that no schema lists must match `unlisted`."""
    names = [name for name in frame.names if name not in frame.members]

    def is_spellable(text: str) -> bool:
        return bool(unlisted.fullmatch(text)) or any(name.startswith(text) for name in names)

    def ending(text: str, met: Sequence[Goal]) -> States:
        is_whole = text in names or (unlisted.fullmatch(text) and not text[-1].isspace())
        return done(text, met) if is_whole else []

    return characters(StringSyntax(ending, is_spellable, frame.likely_key), frame.key_goals)


@dataclasses.dataclass(slots=True)
class Characters(State):
    """A string that has begun with `text`, and may go on."""

    syntax: StringSyntax
    goals: Sequence[Goal]
    text: str

    def step(self, character: str) -> States:
        return self.syntax.step(self, character)

    def extended(self, character: str) -> States:
        text = self.text + character
        return characters(self.syntax, self.goals, text) if self.syntax.is_spellable(text) else []

    def allows_range(self, low: int, high: int) -> bool:
        return any(goal.shape.continues(self.text, low, high, goal.excluded) for goal in self.goals)

    def likely_text(self) -> str:
        forced = os.path.commonprefix([goal.shape.forced(self.text) for goal in self.goals])  # noqa: RUF071
        likely = forced or self.syntax.guess(self.text)[len(self.text) :]
        return self.syntax.spelled(likely)


@dataclasses.dataclass(slots=True)
class _Escape(State):
    """An escape that has begun. It is allowed as long as it can become a character that the string may have."""

    string: Characters
    written: str

    def step(self, character: str) -> States:
        written = self.written + character
        if _SHORT_ESCAPE.fullmatch(written):
            return self.string.extended(json.loads(f'"{written}"'))
        ranges = unicode_escape_ranges(written)
        if ranges and ranges[0][0] == ranges[0][1]:
            return self.string.extended(chr(ranges[0][0]))
        return [_Escape(self.string, written)] if any(self.string.allows_range(*points) for points in ranges) else []

    @property
    def is_plain(self) -> bool:
        return any(goal.shape.is_free for goal in self.string.goals)


def unicode_escape_ranges(escape: str) -> list[tuple[int, int]]:
    """The ranges of the characters that an escape of one UTF-16 unit, or of a surrogate pair, can still become."""
    if not _OPEN_ESCAPE.fullmatch(escape):
        return []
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
