"""Arguments that a call gives as bare text. Only the tool's schema tells whether `123` is a number or a string."""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from litert_executor.structured.containers import Goal, Objects
from litert_executor.structured.grammar import BLANKS
from litert_executor.structured.nodes import frozen
from litert_executor.structured.schema import Schema
from litert_executor.structured.strings import Strings
from litert_executor.text.calls.values import LiteralReader

_LITERAL_START = re.compile(r"\s*(?:[\[{]|[\w.+-]*\s*\Z)")  # of a text that may yet become a literal


class BareText(str):
    """An argument's text. It stands for itself, or for the value that it spells in JSON or in Python."""

    prefers_string = False  # where the schema allows both
    is_unfinished = False

    def readings(self) -> list[Any]:
        """The values that it may stand for, the likelier first. Quotes around it are part of the string."""
        literals = []
        reader = LiteralReader(self.strip(BLANKS))
        with contextlib.suppress(ValueError, RecursionError):
            value = reader.value()
            if reader.position == len(reader.text) and not isinstance(value, str):
                literals.append(value)
        return [str(self), *literals] if self.prefers_string else [*literals, str(self)]

    def fitting(self, goals: Sequence[Goal]) -> list[Any]:
        """Those of its readings that meet a goal."""
        return [value for value in self.readings() if _meets(value, goals)]

    def beginnings(self, goals: Sequence[Goal]) -> list[Any]:
        """The start of the value that an unfinished text will stand for, in a list that is empty if that is unknown."""
        strings = [goal for goal in goals if isinstance(goal.shape, Strings)]
        if strings:
            may_be_literal = len(strings) < len(goals) and _LITERAL_START.match(self)
            return [] if may_be_literal else [str(self)]
        try:
            return [LiteralReader(self, is_lenient=True).value()]
        except (ValueError, RecursionError):
            return []


def _meets(value: Any, goals: Sequence[Goal]) -> bool:
    try:
        return any(goal.is_met_by(frozen(value)) for goal in goals)
    except RecursionError:  # a string may hold hundreds of brackets
        return False


def typed(arguments: Mapping[str, Any], schema: Schema) -> dict[str, Any]:
    """The values of a whole call, by the first alternative of the schema that they fit."""
    if not any(isinstance(text, BareText) for text in arguments.values()):
        return dict(arguments)
    fitting = (reading for reading in _readings(arguments, schema) if schema.contains(reading))
    return next(fitting, {key: str(text) for key, text in arguments.items()})  # the call's check refuses the latter


def typed_unfinished(arguments: Mapping[str, BareText], schema: Schema) -> dict[str, Any]:
    """The first values of an unfinished call, as far as all the alternatives that are still open agree on them."""
    readings = list(_readings(arguments, schema))
    certain = {}
    for key in arguments:
        is_known = all(key in reading for reading in readings)
        if not is_known or len({json.dumps(reading[key]) for reading in readings}) != 1:
            break
        certain[key] = readings[0][key]
    return certain


def _readings(arguments: Mapping[str, BareText], schema: Schema) -> Iterator[dict[str, Any]]:
    """The values for each alternative of the schema that allows every argument. An unfinished one may be missing."""
    for shape in schema.root_shapes:
        assert isinstance(shape, Objects)
        reading = {}
        for key, text in arguments.items():
            goals = shape.member_goals({}, key, [])
            values = text.beginnings(goals) if text.is_unfinished else text.fitting(goals)
            if values:
                reading[key] = values[0]
            elif not (goals and text.is_unfinished):
                break
        else:
            yield reading
