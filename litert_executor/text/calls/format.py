"""What every form of tool call has."""

import dataclasses
import json
import sys
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from litert_executor.text.lark import Lark
from litert_executor.text.stop_strings import partial_start

Schemas = Mapping[str, Mapping[str, Any]]  # of each tool's arguments, by its name
# A grammar lets 1e999 through, and JSON has no infinity to give it back as.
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
        """If a call has opened in the text: what `rule` has to match of it so far."""
        _, is_open, rest = text.partition(self.opening)
        return rest if is_open else None

    def read(self, text: str) -> tuple[list[Call], int] | None:
        """Reads from where `find` pointed, up to the closing. Returns the calls and their end, or None if it cannot."""
        raise NotImplementedError

    def rule(self, lark: Lark, schemas: Schemas, *, is_single: bool) -> str:
        """The grammar of all that follows the opening. `is_single` allows no second call before the closing."""
        raise NotImplementedError


def call_id(index: int) -> str:
    return f"call{index:05}"  # some templates want nine letters and digits


def calling_message(content: str, calls: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """A reply with calls, as a template takes it back."""
    listed = [
        {"id": call["id"], "type": "function", "function": {"name": call["name"], "arguments": call["arguments"]}}
        for call in calls
    ]
    return {"role": "assistant", "content": content, "tool_calls": listed}
