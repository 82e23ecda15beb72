"""Tool calls in a reply. Each model has its own wrapping around them, which its chat template shows."""

import dataclasses
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from drafters.errors import Error
from litert_executor.text.chat_template import ChatTemplate

Tools = Sequence[Mapping[str, Any]]  # each is {"type": "function", "function": {"name": ..., ...}}

_OPENING = re.compile(r'\{\s*"(?:name|arguments|parameters|type)"')
_PROBE = "probe_7f3a"


def checked_tools(tools: object) -> Tools:
    """A copy. A bare function's definition is taken too."""
    example = '{"type": "function", "function": {"name": "get_time", "description": ..., "parameters": SCHEMA}}'
    if not isinstance(tools, list | tuple):
        raise Error(f"tools must be a list of definitions such as {example}, not {type(tools).__name__}.")
    try:
        copies = json.loads(json.dumps(tools))
    except (TypeError, ValueError, RecursionError) as error:
        raise Error(f"tools must be plain JSON, such as [{example}]: {error}.") from None
    names = set()
    for index, tool in enumerate(copies):
        match tool:
            case {"function": {"name": str(name)}} | {"name": str(name)} if name and name not in names:
                names.add(name)
            case _:
                raise Error(f"Tool {index} needs a name of its own, as in {example}.")
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in copies]


def find_calls(text: str, tools: Tools) -> Iterator[tuple[dict[str, Any], slice]]:
    """Each JSON object that names one of the tools, as {"name": ..., "arguments": {...}}, and where it stands."""
    names, end = {tool["function"]["name"] for tool in tools}, 0
    while opening := _OPENING.search(text, end):
        try:
            found, end = json.JSONDecoder().raw_decode(text, opening.start())
        except (ValueError, RecursionError):
            end = opening.end()
            continue
        name, arguments = found.get("name"), found.get("arguments", found.get("parameters", {}))
        if isinstance(name, str) and name in names and isinstance(arguments, dict):
            yield {"name": name, "arguments": arguments}, slice(opening.start(), end)


@dataclasses.dataclass(frozen=True)
class CallFormat:
    """What a template writes before and after a call."""

    opening: str
    closing: str

    @classmethod
    def of(cls, template: ChatTemplate, tools: Tools) -> "CallFormat | None":
        """None for a template that takes calls back as plain text."""
        question, call = {"role": "user", "content": "?"}, {"name": _PROBE, "arguments": {"a": 1}}
        with_call, with_text = (
            template.render([question, reply], tools)
            for reply in (_calling("", [call]), {"role": "assistant", "content": _PROBE})
        )
        if _PROBE not in with_call:
            return None
        before, _, after = with_text.partition(_PROBE)
        for _, place in find_calls(with_call, [{"function": call}]):
            return cls(
                with_call[: place.start].removeprefix(before).strip(),
                with_call[place.stop :].removesuffix(after).strip(),
            )
        raise Error("This model does not write its tool calls as JSON, so they could not be read. Leave tools out.")

    def message(self, text: str, tools: Tools) -> dict[str, Any]:
        """A reply with calls, as the template takes it back."""
        found = list(find_calls(text, tools))
        begins, ends = [0, *(place.stop for _, place in found)], [*(place.start for _, place in found), len(text)]
        between = (text[begin:end].strip() for begin, end in zip(begins, ends, strict=True))
        wrapping = re.compile(
            rf"^\]?\s*{re.escape(self.closing)}|{re.escape(self.opening)}\s*\[?$"
        )  # calls may be a list
        prose = (wrapping.sub("", part).strip() for part in between)
        return _calling("\n".join(part for part in prose if part.strip("[],")), [call for call, _ in found])


def _calling(content: str, calls: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    # Some templates want an id of nine letters and digits.
    listed = [{"id": f"call{index:05}", "type": "function", "function": call} for index, call in enumerate(calls)]
    return {"role": "assistant", "content": content, "tool_calls": listed}
