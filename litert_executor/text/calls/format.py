"""What every form of tool call has."""

import dataclasses
import json
import re
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from litert_executor.structured.grammar import States, Then
from litert_executor.structured.tool_schemas import ToolSchema
from litert_executor.text.searching import partial_start

_ID = re.compile(r"call(\d{5})")
# JSON has no infinity to give 1e999 back as.
JSON = json.JSONDecoder(parse_float=lambda text: max(min(float(text), sys.float_info.max), -sys.float_info.max))


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class CallFormat:
    opening: str
    closing: str = ""
    _: dataclasses.KW_ONLY
    stop: str = ""  # a special token with which the model asks for the results
    is_the_templates: bool = True  # or else the template takes calls back only as text

    @property
    def markers(self) -> list[str]:
        return [self.opening, self.closing]

    def find(self, text: str, *, is_first: bool) -> tuple[int, bool]:
        """Where a call begins or may yet begin, and whether it surely does. `is_first` is that no content precedes."""
        begin = text.find(self.opening)
        return (begin, True) if begin >= 0 else (partial_start(text, [self.opening]), False)

    def opened(self, text: str, names: Collection[str], *, is_first: bool) -> str | None:
        """If a call has opened in the text: what `grammar` has to match of it so far."""
        _, is_open, rest = text.partition(self.opening)
        return rest if is_open else None

    def read(self, text: str) -> tuple[list[Call], int] | None:
        """Reads from where `find` pointed, up to the closing. Returns the calls and their end, or None if it cannot."""
        raise NotImplementedError

    def read_unfinished(self, text: str) -> list[Call]:
        """As `read`, for calls that are still being written. The last one's last value may be cut short."""
        raise NotImplementedError

    def written(self, calls: Sequence[Call]) -> str:
        """Calls as the model writes them, for a template that will not."""
        raise NotImplementedError

    def grammar(self, tools: Sequence[ToolSchema], *, is_single: bool) -> Callable[[Then], States]:
        """The grammar of all that follows the opening. `is_single` allows no second call before the closing."""
        raise NotImplementedError


def unfinished_json(text: str) -> Any:
    """What the start of some JSON holds so far. None if that is nothing, or it is not JSON."""
    import pydantic_core  # slow to import

    try:
        return pydantic_core.from_json(text, allow_partial="trailing-strings")
    except ValueError:
        return None


def call_id(index: int) -> str:
    return f"call{index:05}"  # some templates want nine letters and digits


def calls_made(messages: Sequence[Mapping[str, Any]], opening: str) -> int:
    """A number for the next call's id that no call in these messages has, even one that is there only as text."""
    count = results = highest = 0
    for message in messages:
        listed = message.get("tool_calls")
        listed = [call for call in listed if isinstance(call, Mapping)] if isinstance(listed, list | tuple) else []
        count += len(listed)
        results += message["role"] == "tool"
        if message["role"] == "assistant" and opening:
            count += message["content"].count(opening)
        ids = (_ID.fullmatch(str(id_)) for id_ in [message.get("tool_call_id"), *(call.get("id") for call in listed)])
        highest = max([highest, *(int(match[1]) + 1 for match in ids if match)])
    return max(count, results, highest)


def calling_message(content: str, calls: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """A reply with calls, as a template takes it back."""
    listed = [
        {"id": call["id"], "type": "function", "function": {"name": call["name"], "arguments": call["arguments"]}}
        for call in calls
    ]
    return {"role": "assistant", "content": content, "tool_calls": listed}
