"""Tool calls in a reply. Each model has its own wrapping around them, which its chat template shows."""

import contextlib
import dataclasses
import json
import re
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

from litert_executor.errors import OptionError
from litert_executor.text.chat_template import ChatTemplate
from litert_executor.text.tokenizer import Tokenizer

Tools = Sequence[Mapping[str, Any]]  # each is {"type": "function", "function": {"name": ..., ...}}

_KEYS = ("name", "arguments", "parameters", "id", "type", "function")
_OPENING = re.compile(rf'\{{\s*"(?:{"|".join(_KEYS)})"')
_PROBE = "probe_7f3a"


def checked_tools(tools: object) -> Tools:
    """A copy. A bare function's definition is taken too."""
    example = '{"type": "function", "function": {"name": "get_time", "description": ..., "parameters": SCHEMA}}'
    if not isinstance(tools, list | tuple):
        raise OptionError(
            f"tools must be a list of definitions such as {example}, not {type(tools).__name__}.", option="tools"
        )
    try:
        copies = json.loads(json.dumps(tools))
    except (TypeError, ValueError, RecursionError) as error:
        raise OptionError(f"tools must be plain JSON, such as [{example}]: {error}.", option="tools") from None
    wrapped = [
        tool if isinstance(tool, dict) and "function" in tool else {"type": "function", "function": tool}
        for tool in copies
    ]
    names = set()
    for index, tool in enumerate(wrapped):
        match tool:
            case {"function": {"name": str(name)}} if name and name not in names:
                names.add(name)
            case _:
                raise OptionError(f"Tool {index} needs a name of its own, as in {example}.", option="tools")
    return wrapped


@dataclasses.dataclass(frozen=True)
class CallFormat:
    """The visible text before and after a call."""

    opening: str
    closing: str
    is_the_templates: bool  # or else the template takes calls back as plain text, and this is only the usual wrapping

    @classmethod
    def of(cls, template: ChatTemplate, tokenizer: Tokenizer, tools: Tools) -> "CallFormat":
        question, call = {"role": "user", "content": "?"}, {"id": _call_id(0), "name": _PROBE, "arguments": {"a": 1}}
        with_call, with_text = (
            template.render([question, reply], tools)
            for reply in (_calling("", [call]), {"role": "assistant", "content": _PROBE})
        )
        if _PROBE not in with_call:
            return cls("<tool_call>", "</tool_call>", is_the_templates=False)
        before, _, after = with_text.partition(_PROBE)
        for _, place in _objects(with_call, {_PROBE}, 0):
            ends = with_call[: place.start].removeprefix(before), with_call[place.stop :].removesuffix(after)
            opening, closing = (tokenizer.without_special(end).strip() for end in ends)
            return cls(opening, closing, is_the_templates=True)
        raise OptionError(
            "This model does not write its tool calls as JSON, so they could not be read. Leave tools out.",
            option="tools",
        )

    def calls(self, text: str, tools: Tools) -> list[dict[str, Any]]:
        """Each has "id", "name" and "arguments"."""
        return [{"id": _call_id(index), **call} for index, (call, _) in enumerate(self._found(text, tools))]

    def message(self, text: str, tools: Tools) -> dict[str, Any]:
        """A reply with calls, as a template takes it back."""
        places = [place for _, place in self._found(text, tools)]
        begins, ends = [0, *(place.stop for place in places)], [*(place.start for place in places), len(text)]
        between = (text[begin:end].strip() for begin, end in zip(begins, ends, strict=True))
        # Several calls may stand in one list.
        wrapping = re.compile(rf"^\]?\s*{re.escape(self.closing)}|{re.escape(self.opening)}\s*\[?$")
        prose = (wrapping.sub("", part).strip() for part in between)
        return _calling("\n".join(part for part in prose if part.strip("[],")), self.calls(text, tools))

    def surely_prose(self, text: str) -> str:
        """The start of an unfinished text that cannot be part of a call."""
        marks = [self.opening] if self.opening else []
        marks += [] if self.opening and self.is_the_templates else [f'{{"{key}"' for key in _KEYS]
        marks = ["".join(mark.split()) for mark in marks]
        for begin in range(len(text)):
            if any(
                text[begin] == mark[0] and mark.startswith("".join(text[begin:].split())[: len(mark)]) for mark in marks
            ):
                return text[:begin].rstrip()
        return text.rstrip()

    def _found(self, text: str, tools: Tools) -> Iterator[tuple[dict[str, Any], slice]]:
        """Where calls have an opening, JSON before it only speaks of a tool."""
        begin = text.find(self.opening) if self.is_the_templates else 0
        return _objects(text, {tool["function"]["name"] for tool in tools}, len(text) if begin < 0 else begin)


def _objects(text: str, names: Container[str], end: int) -> Iterator[tuple[dict[str, Any], slice]]:
    """The JSON objects from `end` on that hold one of the names, its arguments and nothing else, and their places."""
    while opening := _OPENING.search(text, end):
        try:
            found, end = json.JSONDecoder().raw_decode(text, opening.start())
        except (ValueError, RecursionError):
            end = opening.end()
            continue
        call = found["function"] if isinstance(found.get("function"), dict) else found
        name, arguments = call.get("name"), call.get("arguments", call.get("parameters")) or {}
        if isinstance(arguments, str):
            with contextlib.suppress(ValueError, RecursionError):
                arguments = json.loads(arguments)
        if isinstance(name, str) and name in names and isinstance(arguments, dict) and call.keys() <= set(_KEYS):
            yield {"name": name, "arguments": arguments}, slice(opening.start(), end)


def _call_id(index: int) -> str:
    return f"call{index:05}"  # some templates want nine letters and digits


def _calling(content: str, calls: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    listed = [
        {"id": call["id"], "type": "function", "function": {"name": call["name"], "arguments": call["arguments"]}}
        for call in calls
    ]
    return {"role": "assistant", "content": content, "tool_calls": listed}
