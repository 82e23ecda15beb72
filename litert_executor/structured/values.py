"""Follows one JSON value as it is written, member by member, in whatever syntax.

A value may fit several shapes of its schema until it ends, so each open place keeps all that it may still become.
"""

import dataclasses
import enum
import functools
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from litert_executor.structured.numbers import exact

Key = str | int  # of an object's member, or of an array's
Value = Hashable  # a str, a Fraction, a Word or a Container, so that equal JSON values are equal here
Members = Mapping[Key, Value]
MOST_NESTING = 128  # parsers refuse much more


class Word(enum.Enum):
    """Python would take True for 1."""

    TRUE = True
    FALSE = False
    NULL = None


class Container(NamedTuple):
    is_array: bool
    members: frozenset[tuple[Key, Value]]


def frozen(value: Any) -> Value:
    """A value as `json.loads` gives it, in our form."""
    if isinstance(value, dict | list):
        members = value.items() if isinstance(value, dict) else enumerate(value)
        return Container(isinstance(value, list), frozenset((key, frozen(one)) for key, one in members))
    if value is None or isinstance(value, bool):
        return Word(value)
    return value if isinstance(value, str) else exact(value)


class Shape(Protocol):
    """A set of values of one type."""

    def contains(self, value: Value) -> bool: ...

    def has_value(self, taken: Collection[Value]) -> bool:
        """Whether it has a value that is not among `taken`."""


class Goal(NamedTuple):
    """What a value may become: any of `shape` but those `taken`, which would repeat a key or an item of a set."""

    shape: Any
    taken: frozenset[Value] = frozenset()

    def is_met_by(self, value: Value) -> bool:
        return value not in self.taken and self.shape.contains(value)


@dataclasses.dataclass(frozen=True)
class Frame:
    """An array or an object that has not ended. The shapes of its goals are `Containers`."""

    is_array: bool
    depth: int
    members: Members
    rivals: Mapping[Goal, Sequence[Members]]  # for each goal that is still open, the taken values that it may yet equal

    @classmethod
    def opened(cls, goals: Sequence[Goal], is_array: bool, depth: int) -> "Frame":
        return cls(is_array, depth, {}, {goal: goal.shape.rivals_among(goal.taken) for goal in goals})

    def closing_goals(self) -> list[Goal]:
        """The goals that it meets if it ends here."""
        return [goal for goal, rivals in self.rivals.items() if goal.shape.may_close(self.members, rivals)]

    def value(self) -> Container:
        return Container(self.is_array, frozenset(self.members.items()))

    @functools.cached_property
    def key_goals(self) -> list[Goal]:
        """What an object's next key may be."""
        each = (goal.shape.key_goals(self.members, rivals) for goal, rivals in self.rivals.items())
        return list(dict.fromkeys(goal for goals in each for goal in goals))

    @functools.cached_property
    def names(self) -> list[str]:
        """The keys that an object's schemas list."""
        return [name for goal in self.rivals for name in goal.shape.names]

    def likely_key(self, start: str) -> str:
        """The next key that begins so, in the schema's order, with required keys first."""
        return next((name for name in self.names if name.startswith(start) and name not in self.members), "")

    def slot(self, key: Key) -> "Slot":
        parts = {goal: goal.shape.member_goals(self.members, key, rivals) for goal, rivals in self.rivals.items()}
        return Slot(self, key, parts)


@dataclasses.dataclass(frozen=True)
class Slot:
    """The place of a frame's next member."""

    frame: Frame
    key: Key
    goals_by_outer: Mapping[Goal, Sequence[Goal]]  # what it may become, for each goal of the frame

    @property
    def goals(self) -> list[Goal]:
        return list(dict.fromkeys(goal for goals in self.goals_by_outer.values() for goal in goals))

    def filled(self, value: Value, met: Sequence[Goal]) -> Frame:
        """The frame with this member, which has `met` some of the slot's goals."""
        frame, reached = self.frame, set(met)
        rivals = {
            outer: [rival for rival in frame.rivals[outer] if rival.get(self.key) == value]
            for outer, goals in self.goals_by_outer.items()
            if not reached.isdisjoint(goals)
        }
        return Frame(frame.is_array, frame.depth, {**frame.members, self.key: value}, rivals)
