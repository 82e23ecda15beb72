"""Calls as JSON objects: between tags (Qwen, Granite, SmolLM3, Hermes), in a list (Mistral) or bare (Llama 3)."""

import contextlib
import dataclasses
import itertools
import json
import math
import re
from collections.abc import Collection, Sequence
from typing import Any

from litert_executor.structured.grammar import States, Then, blanks, literal
from litert_executor.structured.nodes import Node, closed_object, constant
from litert_executor.structured.shapes import Shapes
from litert_executor.structured.syntax import JsonSyntax
from litert_executor.structured.tool_schemas import ToolSchema
from litert_executor.text.calls.format import JSON, Call, CallFormat, unfinished_json

_KEYS = ("name", "arguments", "parameters", "id", "type", "function")
OBJECT = re.compile(rf'\{{\s*"(?:{"|".join(_KEYS)})"')  # the start of an object that may be a call
_UNFINISHED = re.compile(r'\{\s*(?:"[a-z]{0,10})?\Z')  # the end of a text, where it may yet become an OBJECT
_ID = Node({"type": {"string"}, "pattern": "^[a-zA-Z0-9]{9}$"})  # as Mistral's models write one
_NAMED = re.compile(r'\{\s*(?:"type"\s*:\s*"function",\s*)?"name"\s*:\s*"([^"]*)"')


@dataclasses.dataclass(frozen=True)
class JsonCalls(CallFormat):
    """Calls as JSON objects.

    Without an opening, any object that names a tool is a call. Where the opening is only a guess, a bare object at the
    start of the answer is a call too.
    """

    is_list: bool = False  # whether all the calls of a reply are in one JSON list
    arguments_key: str = "arguments"

    def find(self, text: str, *, is_first: bool) -> tuple[int, bool]:
        bare = None
        if not self.opening:
            bare = OBJECT.search(text) or _UNFINISHED.search(text)
        elif is_first and not self.is_from_template:
            start = len(text) - len(text.lstrip())
            bare = OBJECT.match(text, start) or _UNFINISHED.match(text, start)
        if bare:
            return bare.start(), bare.re is OBJECT
        return super().find(text, is_first=is_first) if self.opening else (len(text), False)

    def opened(self, text: str, names: Collection[str], *, is_first: bool) -> str | None:
        """A bare object may be other JSON, so the grammar takes over only once it has named a tool."""
        begin, _ = self.find(text, is_first=is_first)
        bare_objects = [_NAMED.match(text, begin)] if self.opening else _NAMED.finditer(text, begin)
        for bare in bare_objects:
            if bare and bare[1] in names and not self.is_list:
                return text[bare.start() :]
        return super().opened(text, names, is_first=False) if self.opening else None

    def read(self, text: str) -> tuple[list[Call], int] | None:
        start = len(text) - len(text.removeprefix(self.opening).lstrip())
        try:
            value, end = JSON.raw_decode(text, start)
        except (ValueError, RecursionError):
            return None
        if not isinstance(value, dict | list):  # a number may go on in the next piece
            return None
        objects = value if isinstance(value, list) else [value]
        calls = list(filter(None, map(_call, objects)))
        return calls if len(calls) == len(objects) else [], end

    def read_unfinished(self, text: str) -> list[Call]:
        value = unfinished_json(text.removeprefix(self.opening))
        objects = value if isinstance(value, list) else [value]
        last_keys = list(objects[-1]) if objects and isinstance(objects[-1], dict) else []
        has_whole_name = "name" in last_keys[:-1]  # since another key follows it
        calls = map(_call, objects if has_whole_name else objects[:-1])
        return list(filter(None, itertools.takewhile(bool, calls)))

    def written(self, calls: Sequence[Call]) -> str:
        texts = [
            json.dumps({"name": name, self.arguments_key: arguments}, ensure_ascii=False) for name, arguments in calls
        ]
        if self.is_list:
            return f"{self.opening}[{', '.join(texts)}]{self.closing}"
        return "\n".join(f"{self.opening}\n{text}\n{self.closing}".strip() for text in texts)

    def grammar(self, tools: Sequence[ToolSchema], then: Then, *, is_single: bool) -> States:
        whole = Node({"anyOf": [self._call_node(tool) for tool in tools]})
        if self.is_list:
            whole = Node({"type": {"array"}, "items": whole, "minItems": 1, "maxItems": 1 if is_single else math.inf})
        usual_gap = "\n" if self.closing and not self.is_list else ""

        def closing() -> States:
            return blanks(literal(self.closing, then), usual_gap) if self.closing else then()

        return blanks(JsonSyntax().value(Shapes().possible([whole]), closing), usual_gap)

    def _call_node(self, tool: ToolSchema) -> Node:
        """The schema of a whole call to one tool. As in any object, its keys may come in any order."""
        properties = {"name": constant(tool.name), self.arguments_key: tool.schema.root}
        if self.is_list:
            properties["id"] = _ID
        if not (self.opening and self.is_from_template):
            properties["type"] = constant("function")
        required = ["name"] if tool.schema.contains({}) else ["name", self.arguments_key]
        return closed_object(properties, required)


HERMES = JsonCalls("<tool_call>", "</tool_call>")


def _call(value: Any) -> Call | None:
    """The call that an object is, if it holds a name, arguments and nothing else."""
    if not isinstance(value, dict):
        return None
    call = value["function"] if isinstance(value.get("function"), dict) else value
    name = call.get("name")
    arguments = call.get("arguments", call.get("parameters")) or {}
    if isinstance(arguments, str):
        with contextlib.suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    if isinstance(name, str) and isinstance(arguments, dict) and call.keys() <= set(_KEYS):
        return Call(name, arguments)
    return None
