"""The interface of a form of tool call, and the ids of calls."""

import abc
import dataclasses
import json
import re
import sys
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from litert_executor.errors import OptionError
from litert_executor.structured.containers import Objects
from litert_executor.structured.grammar import States, Then
from litert_executor.structured.schema import Schema
from litert_executor.structured.tool_schemas import ToolSchema
from litert_executor.text.markers import partial_start

_ID = re.compile(r"call(\d{5})")
# Reads 1e999 as the largest float, since infinity could not be written back as JSON.
JSON = json.JSONDecoder(parse_float=lambda text: max(min(float(text), sys.float_info.max), -sys.float_info.max))


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class CallFormat(abc.ABC):
    """How a model family writes tool calls.

    `find` is the one rule for where a call begins. The reply's parser holds text back from there, and `opened`, which
    builds on it, tells the sampler and the stream of deltas when a grammar takes over.
    """

    LAST_CHARACTERS: ClassVar[str] = "}]"  # what `read` takes ends with one of these
    NEEDS_SCHEMAS: ClassVar[bool] = False  # whether only a tool's schema tells the types of its arguments

    opening: str
    closing: str = ""
    _: dataclasses.KW_ONLY
    stop: str = ""  # a special token with which the model asks for the results
    is_from_template: bool = True  # False for a guess, where the template writes no calls and takes them as text

    @property
    def markers(self) -> list[str]:
        """The texts that mean nothing outside a call, and are left out of a reply's content."""
        return [self.opening, self.closing]

    @property
    def markup(self) -> list[str]:
        """All the texts of a call that may be special tokens, or hold some."""
        return self.markers

    def find(self, text: str, *, is_first: bool) -> tuple[int, bool]:
        """Where a call begins or may yet begin, and whether its opening is whole.

        `is_first` says that the text is the start of the answer.
        """
        begin = text.find(self.opening)
        return (begin, True) if begin >= 0 else (partial_start(text, [self.opening]), False)

    def opened(self, text: str, names: Collection[str], *, is_first: bool) -> str | None:
        """The text that `grammar` has to match so far, if a call to one of these tools has opened. Otherwise None."""
        begin, is_open = self.find(text, is_first=is_first)
        return text[begin + len(self.opening) :] if is_open else None

    @abc.abstractmethod
    def read(self, text: str) -> tuple[list[Call], int] | None:
        """Parses a text that starts where `find` pointed. Returns the calls and their length, without the closing.

        It returns None if they are malformed or unfinished.
        """

    @abc.abstractmethod
    def read_unfinished(self, text: str) -> list[Call]:
        """As `read`, for calls that are still being written. The last one's last value may be cut short."""

    def typed(self, arguments: dict[str, Any], schema: Schema) -> dict[str, Any]:
        """The arguments that `read` gave, as plain JSON values. It changes them only if the form `NEEDS_SCHEMAS`."""
        return arguments

    def typed_unfinished(self, arguments: dict[str, Any], schema: Schema) -> dict[str, Any]:
        """As `typed`, for a call that is still being written. It leaves out what further text could change."""
        return arguments

    @abc.abstractmethod
    def written(self, calls: Sequence[Call]) -> str:
        """Calls as the model writes them, for a template that does not write them itself."""

    @abc.abstractmethod
    def grammar(self, tools: Sequence[ToolSchema], then: Then, *, is_single: bool) -> States:
        """The grammar of all that follows the opening. `is_single` allows no second call before the closing."""


def check_names(form: CallFormat, tools: Sequence[ToolSchema]) -> None:
    """Refuses a tool whose name, or a parameter's, would not be read back from a form that has no escapes for it."""

    def is_read_back(name: str, keys: Sequence[str]) -> bool:
        calls, _ = form.read(form.written([Call(name, dict.fromkeys(keys, 0))])) or ([], 0)
        return [(call.name, list(call.arguments)) for call in calls] == [(name, list(keys))]

    for tool in tools:
        keys = [key for shape in tool.schema.root_shapes if isinstance(shape, Objects) for key in shape.names]
        faults = [] if is_read_back(tool.name, []) else ["name"]
        faults += [f"parameter {key!r:.100}" for key in keys if not is_read_back("f", [key])]
        if faults:
            raise OptionError(
                f"The {faults[0]} of the tool {tool.name:.100} cannot be written in this model's form of a call. "
                "Rename it, with letters, digits and underscores.",
                option="tools",
            )


def keyword_arguments(call: Call) -> Mapping[str, Any]:
    """A past call's arguments by name. A client may send back any text for them, such as JSON that was cut short."""
    if isinstance(call.arguments, dict):
        return call.arguments
    return {"arguments": call.arguments} if call.arguments else {}


def unfinished_json(text: str) -> Any:
    """The value that the start of some JSON holds so far. None if that is nothing, or it is not JSON."""
    import pydantic_core  # slow to import

    try:
        return pydantic_core.from_json(text, allow_partial="trailing-strings")
    except ValueError:
        return None


def call_id(index: int) -> str:
    return f"call{index:05}"  # some templates want nine letters and digits


def calls_made(messages: Sequence[Mapping[str, Any]], opening: str) -> int:
    """A number for the next call's id that no call in these messages has, even one that is there only as text."""
    count = results = 0
    ids = []
    for message in messages:
        listed = message.get("tool_calls")
        listed = [call for call in listed if isinstance(call, Mapping)] if isinstance(listed, list | tuple) else []
        count += len(listed)
        results += message["role"] == "tool"
        if message["role"] == "assistant" and opening:
            count += message["content"].count(opening)
        ids += [message.get("tool_call_id"), *(call.get("id") for call in listed)]
    matches = filter(None, (_ID.fullmatch(str(id_)) for id_ in ids))
    return max(count, results, *(int(match[1]) + 1 for match in matches))


def calling_message(content: str, calls: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """A reply with calls, as a template takes it back."""
    listed = [
        {"id": call["id"], "type": "function", "function": {"name": call["name"], "arguments": call["arguments"]}}
        for call in calls
    ]
    return {"role": "assistant", "content": content, "tool_calls": listed}
