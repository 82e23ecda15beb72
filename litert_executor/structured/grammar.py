"""Matches text against a grammar, a character at a time. No state is ever changed, so a draft tree can branch freely.

A grammar is a list of states, as in an NFA: a character is allowed if any state allows it. A function that makes states
takes `then`, a function that makes the states that follow them. So states are made only as the text reaches them.
"""

import codecs
import dataclasses
import os
from collections.abc import Callable, Sequence

from litert_executor.structured.strings import LAST_POINT

States = Sequence["State"]
Then = Callable[[], States]
BLANKS = " \t\n\r"
MOST_BLANKS = 128  # in a row, so that a model cannot get lost in them
_LONGEST_FORCED = 64  # characters
_FIRST_POINTS = {2: 0x80, 3: 0x800, 4: 0x10000}  # by the length of a character in UTF-8


class State:
    """A place in a grammar."""

    def step(self, character: str) -> States:
        """The states after one more character. There are none if it is not allowed."""
        raise NotImplementedError

    def allows_range(self, low: int, high: int) -> bool:
        """Whether a code point from `low` to `high`, all beyond ASCII, may come next. A token can end inside one."""
        return False

    def likely_text(self) -> str:
        """The text that is likely to come next."""
        return ""

    def normal_form(self, character: str) -> str | None:
        """What `Normalizer` writes for the character that led here. None leaves that to the other states."""
        return None

    @property
    def is_plain(self) -> bool:
        """Whether it has been reached without needless blanks, escapes or exponents."""
        return True


@dataclasses.dataclass(slots=True)
class End(State):
    """The end of a grammar. The last token may go on beyond it, with the text `rest`."""

    allowed: str | None = ""  # the characters that it may go on with; None for any
    rest: str = ""

    def step(self, character: str) -> States:
        is_allowed = self.allowed is None or character in self.allowed
        return [End(self.allowed, self.rest + character)] if is_allowed else []

    def allows_range(self, low: int, high: int) -> bool:
        return self.allowed is None

    def normal_form(self, character: str) -> str | None:
        return "" if self.rest else None


def end(allowed: str | None = "") -> Then:
    """The `then` that ends a grammar."""
    return lambda: [End(allowed)]


@dataclasses.dataclass(slots=True)
class _Literal(State):
    text: str
    then: Then

    def step(self, character: str) -> States:
        return literal(self.text[1:], self.then) if character == self.text[0] else []

    def allows_range(self, low: int, high: int) -> bool:
        return low <= ord(self.text[0]) <= high

    def likely_text(self) -> str:
        return self.text


def literal(text: str, then: Then) -> States:
    """Exactly this text."""
    return [_Literal(text, then)] if text else then()


@dataclasses.dataclass(slots=True)
class _Blanks(State):
    following: States
    usual: str
    allowed: str
    written: str = ""

    def step(self, character: str) -> States:
        if character not in self.allowed or len(self.written) == MOST_BLANKS:
            return []
        return [_Blanks(self.following, self.usual, self.allowed, self.written + character), *self.following]

    def normal_form(self, character: str) -> str | None:
        return "" if self.written else character + self.usual

    @property
    def is_plain(self) -> bool:
        return self.usual.startswith(self.written)


def blanks(following: States, usual: str = "", allowed: str = BLANKS) -> States:
    """Any blanks, or none, before the `following` states. Models most often write the `usual` ones."""
    return [_Blanks(following, usual, allowed), *following] if following else []


@dataclasses.dataclass(slots=True)
class _Unusual(State):
    state: State

    def step(self, character: str) -> States:
        return self.state.step(character)

    def allows_range(self, low: int, high: int) -> bool:
        return self.state.allows_range(low, high)

    @property
    def is_plain(self) -> bool:
        return False


def unusual(states: States) -> States:
    """A spelling that is allowed, but that is left out of account when the next text is predicted."""
    return [_Unusual(state) for state in states]


@dataclasses.dataclass(slots=True)
class _Unless(State):
    state: State
    forbidden: States

    def step(self, character: str) -> States:
        forbidden = [after for state in self.forbidden for after in state.step(character)]
        if any(isinstance(state, End) for state in forbidden):
            return []
        return unless(self.state.step(character), forbidden)

    def allows_range(self, low: int, high: int) -> bool:
        return self.state.allows_range(low, high)

    def likely_text(self) -> str:
        return self.state.likely_text()

    @property
    def is_plain(self) -> bool:
        return self.state.is_plain


def unless(states: States, forbidden: States) -> States:
    """A negative look-ahead: the `states`, but for any text that begins with a whole match of `forbidden`."""
    return [_Unless(state, forbidden) for state in states] if forbidden else states


@dataclasses.dataclass(frozen=True, slots=True)
class Match:
    """How far some bytes have got in a grammar."""

    states: States
    unfinished: bytes = b""  # the first bytes of a character
    last: str = ""  # the last character
    is_indented: bool = False  # whether the text is spread over indented lines, whose blanks cannot be predicted

    def after(self, data: bytes) -> "Match | None":
        """None if the grammar does not allow these bytes next."""
        data = self.unfinished + data
        try:
            text, used = codecs.utf_8_decode(data, "strict", False)
        except UnicodeDecodeError:
            return None
        states = self.states
        last = self.last
        is_indented = self.is_indented
        for character in text:
            states = [after for state in states for after in state.step(character)]
            if not states:
                return None
            is_indented |= last == "\n" and character in " \t"
            last = character
        unfinished = data[used:]
        if unfinished:
            low, high = _code_points_with_prefix(unfinished)
            if low > high or not any(state.allows_range(low, high) for state in states):
                return None
        return Match(states, unfinished, last, is_indented)

    @property
    def can_end(self) -> bool:
        return not self.unfinished and any(isinstance(state, End) for state in self.states)

    @property
    def is_in_text(self) -> bool:
        """Whether it is inside a string that may go on with any letter."""
        return not self.unfinished and all(self.after(letter.encode()) for letter in "aZé")

    @property
    def rest(self) -> str | None:
        """Once the grammar has ended: the text that went on beyond it."""
        ends = [state for state in self.states if isinstance(state, End)]
        return ends[0].rest if ends and len(ends) == len(self.states) else None

    @property
    def is_plain(self) -> bool:
        runs = [state for state in self.states if isinstance(state, _Blanks)]
        return any(state.is_plain for state in runs or self.states)

    def forced_text(self) -> str:
        """The text that is forced next, in its usual spelling, with keys in the schema's order."""
        text = ""
        match: Match | None = self
        while match and len(text) < _LONGEST_FORCED:
            more = match._next_forced()[:_LONGEST_FORCED]
            match = match.after(more.encode()) if more else None
            if match:
                text += more
        return text

    def _next_forced(self) -> str:
        if self.unfinished:
            return ""
        for state in self.states:
            if isinstance(state, _Blanks):
                may_be_indentation = self.last not in ':"' and (not state.written or "\n" in state.written)
                if self.is_indented and may_be_indentation:
                    return ""
                if state.usual and not state.written:
                    return state.usual
        texts = [state.likely_text() for state in self.states if not isinstance(state, _Blanks | _Unusual)]
        return os.path.commonprefix(texts)  # noqa: RUF071


class Normalizer:
    """Rewrites JSON in one spelling as it streams: on one line, with `", "` and `": "`, and integers without `.0`.

    The model stays free to spell it as it likes, since to overrule it could change the values that follow.
    """

    def __init__(self, grammar: States) -> None:
        """The text must be one that the `grammar` allows."""
        self._match: Match | None = Match(grammar)

    def add(self, text: str) -> str:
        return "".join(map(self._normalized, text))

    def _normalized(self, character: str) -> str:
        self._match = self._match and self._match.after(character.encode())
        forms = (state.normal_form(character) for state in self._match.states) if self._match else ()
        return next((form for form in forms if form is not None), character)


def _code_points_with_prefix(data: bytes) -> tuple[int, int]:
    """The first and the last code point whose UTF-8 begins with these bytes."""
    length = f"{data[0]:b}".index("0")  # the first byte has a leading 1 for each byte of the character
    bits = data[0] & (0x7F >> length)
    for byte in data[1:]:
        bits = (bits << 6) | (byte & 0x3F)
    missing_bits = 6 * (length - len(data))
    last = 0xD7FF if data[0] == 0xED else LAST_POINT  # surrogates are no characters
    return max(bits << missing_bits, _FIRST_POINTS[length]), min(((bits + 1) << missing_bits) - 1, last)
