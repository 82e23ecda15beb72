"""The calls of a reply, given out while they are written, as OpenAI's streams have them."""

import json
import string
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from litert_executor.text.calls.format import Call, CallFormat

_IN_WORDS = string.ascii_letters + string.digits + ".+-"  # the characters of a number, which may yet go on
_GROWTH = 1 / 64  # a call is read again once it is this much longer, so a long one takes time in step with its length


class CallDelta(NamedTuple):
    number: int  # of the call in the reply
    name: str
    is_first: bool  # whether it begins the call
    arguments: str  # the next part of their JSON


class CallStream:
    """Whatever form the model writes its calls in, a call's deltas join to `json.dumps` of its arguments."""

    def __init__(self, form: CallFormat, names: Collection[str]) -> None:
        """JSON that names none of these tools is no call."""
        self._form = form
        self._names = names
        self._sent: list[str] = []  # of each call's arguments
        self._whole = 0  # calls that have gone out to their end
        self._read = 0  # characters of the open call, when it was last read

    @property
    def has_open_call(self) -> bool:
        """Whether a call has begun to go out, and has not ended."""
        return len(self._sent) > self._whole

    def add(self, calls: Sequence[Mapping[str, Any]], open_call: str, *, is_last: bool = False) -> list[CallDelta]:
        """`calls` are all that are whole so far, and `open_call` is the text of any that follow."""
        known = [(call["name"], _json(call["arguments"])) for call in calls[self._whole :]]
        if known:
            self._read = 0
        if len(open_call) > self._read * (1 if is_last else 1 + _GROWTH):
            self._read = len(open_call)
            unfinished = self._form.read_unfinished(open_call)
            is_constrained = self._form.opened(open_call, self._names, is_first=True) is not None
            if is_constrained and all(call.name in self._names for call in unfinished):
                known += _certain(unfinished)
        deltas = []
        for number, (name, text) in enumerate(known, start=self._whole):
            is_first = number == len(self._sent)
            self._sent += [""] * is_first
            if is_first or len(text) > len(self._sent[number]):
                deltas.append(CallDelta(number, name, is_first, text[len(self._sent[number]) :]))
                self._sent[number] = text
        self._whole = len(calls)
        return deltas


def _certain(calls: Sequence[Call]) -> list[tuple[str, str]]:
    """Each call's name, and as much of its JSON as will stay. The last call is unfinished."""
    known = [(name, _json(arguments)) for name, arguments in calls]
    if known:
        name, text = known.pop()
        opened = text.rstrip("]}")
        known.append((name, opened[:-1] if opened.endswith('"') else opened.rstrip(_IN_WORDS)))
    return known


def _json(arguments: Any) -> str:
    return json.dumps(arguments, ensure_ascii=False)
