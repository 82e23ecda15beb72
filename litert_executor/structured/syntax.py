"""The grammar of a value's text, in JSON or in a syntax like it."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar

from litert_executor.structured.characters import StringSyntax, characters
from litert_executor.structured.containers import Arrays, Objects
from litert_executor.structured.grammar import State, States, Then, blanks, literal
from litert_executor.structured.numbers import Numbers, Numeral
from litert_executor.structured.strings import Strings
from litert_executor.structured.values import MOST_NESTING, Frame, Goal, Shape, Slot, Value, Word

Done = Callable[[Value, Sequence[Goal]], States]  # gives what may follow a value, which has met these goals


class JsonSyntax:
    """JSON with any blanks, any escapes and any order of keys. A subclass may spell strings and keys otherwise."""

    WORDS: ClassVar[Mapping[str, Word]] = {"true": Word.TRUE, "false": Word.FALSE, "null": Word.NULL}
    SPACE = " "  # what is usual after a comma or a colon

    def value(self, shapes: Sequence[Shape], then: Then) -> States:
        """The grammar of any value of these shapes."""
        return self._value([Goal(shape) for shape in shapes], 0, lambda value, met: then())

    def string(self, goals: Sequence[Goal], done: Done, guess: Callable[[str], str] = lambda text: "") -> States:
        def ending(text: str, met: Sequence[Goal]) -> States:
            return literal('"', lambda: done(text, met))

        return literal('"', lambda: characters(StringSyntax(ending, is_json=True, guess=guess), goals))

    def key(self, frame: Frame, done: Done) -> States:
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
        if of_kind(Arrays) and depth < MOST_NESTING:
            states += literal("[", lambda: self._members(Frame.opened(of_kind(Arrays), True, depth + 1), done))
        if of_kind(Objects) and depth < MOST_NESTING:
            states += literal("{", lambda: self._members(Frame.opened(of_kind(Objects), False, depth + 1), done))
        return states

    def _word(self, spelling: str, word: Word, met: Sequence[Goal], done: Done) -> States:
        return literal(spelling, lambda: done(word, met)) if met else []

    def _members(self, frame: Frame, done: Done) -> States:
        """What may follow a bracket or a member: the next member, or the closing bracket."""
        states = list(self._member(frame, done))
        if states and frame.members:
            member = states
            states = list(literal(",", lambda: blanks(member, self.SPACE)))
        met = frame.closing_goals()
        if met:
            states += literal("]" if frame.is_array else "}", lambda: done(frame.value(), met))
        return blanks(states)

    def _member(self, frame: Frame, done: Done) -> States:
        def after_key(key: Value, met: Sequence[Goal]) -> States:
            assert isinstance(key, str)
            value = self._filling(frame.slot(key), done)
            return blanks(literal(":", lambda: blanks(value, self.SPACE))) if value else []

        if frame.is_array:
            return self._filling(frame.slot(len(frame.members)), done)
        return self.key(frame, after_key) if frame.key_goals else []

    def _filling(self, slot: Slot, done: Done) -> States:
        return self._value(
            slot.goals, slot.frame.depth, lambda value, met: self._members(slot.filled(value, met), done)
        )


@dataclasses.dataclass(slots=True)
class _Number(State):
    goals: Sequence[Goal]
    done: Done
    text: str = ""
    is_integer: bool = False  # whether it could be nothing else when its point came

    def step(self, character: str) -> States:
        text = self.text + character
        numeral = Numeral.parse(text)
        if numeral is None:
            return []
        value = numeral.value()
        growing = [goal for goal in self.goals if goal.shape.continues(numeral, goal.taken)]
        met = [goal for goal in self.goals if goal.is_met_by(value)]
        if not growing:
            return []
        is_integer = all(goal.shape.is_integer for goal in growing) if character == "." else self.is_integer
        return [_Number(growing, self.done, text, is_integer), *(self.done(value, met) if met else ())]

    def normal_form(self, character: str) -> str | None:
        return "" if self.is_integer and "e" not in self.text.lower() else None

    def hint(self) -> str:
        """The shortest exponent, for a number that cannot do without one."""
        numeral = Numeral.parse(self.text)
        if not (numeral and numeral.whole) or self._fits_plainly(numeral):
            return ""
        exponents = (goal.shape.first_exponent(numeral, goal.taken) for goal in self.goals)
        exponent = next(filter(None, exponents), None)
        if exponent is None:
            return ""
        if numeral.exponent is not None:
            return exponent.removeprefix(numeral.exponent)
        return f"0e{exponent}" if numeral.fraction == "" else f"e{exponent}"

    @property
    def is_plain(self) -> bool:
        numeral = Numeral.parse(self.text)
        assert numeral
        is_padded = self.text.endswith("00") or all(goal.shape.has_only_integers for goal in self.goals)
        return not self.text or (self._fits_plainly(numeral) and not (is_padded and "." in self.text))

    def _fits_plainly(self, numeral: Numeral) -> bool:
        return any(goal.shape.continues(numeral, goal.taken, plainly=True) for goal in self.goals)
