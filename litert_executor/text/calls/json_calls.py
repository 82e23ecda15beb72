"""Calls as JSON objects: between tags (Qwen, Granite, SmolLM3, Hermes), in a list (Mistral) or bare (Llama 3)."""

import contextlib
import dataclasses
import itertools
import json
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

from litert_executor.structured.grammar import States, Then, blanks, literal
from litert_executor.structured.nodes import Node, closed_object, constant
from litert_executor.structured.shapes import Shapes
from litert_executor.structured.syntax import JsonSyntax
from litert_executor.structured.tool_schemas import ToolSchema
from litert_executor.text.calls.format import JSON, Call, CallFormat, unfinished_json

_KEYS = ("name", "arguments", "parameters", "id", "type", "function")
OBJECT = re.compile(rf'\{{\s*"(?:{"|".join(_KEYS)})"')
_UNFINISHED = re.compile(r'\{\s*(?:"[a-z]{0,10})?\Z')
_ID = Node({"type": {"string"}, "pattern": "^[a-zA-Z0-9]{9}$"})  # as Mistral's models write one
_NAMED = re.compile(r'\{\s*(?:"type"\s*:\s*"function",\s*)?"name"\s*:\s*"([^"]*)"')


@dataclasses.dataclass(frozen=True)
class JsonCalls(CallFormat):
    """Without an opening, any object that names a tool is a call. Where the opening is a guess, a first one is too."""

    is_list: bool = False
    arguments_key: str = "arguments"

    def find(self, text: str, *, is_first: bool) -> tuple[int, bool]:
        if self.opening and not (is_first and not self.is_the_templates and text.lstrip().startswith("{")):
            return super().find(text, is_first=is_first)
        whole, unfinished = OBJECT.search(text), _UNFINISHED.search(text)
        if (bare := whole or unfinished) and not (self.opening and text[: bare.start()].strip()):
            return bare.start(), bare is whole
        return super().find(text, is_first=is_first) if self.opening else (len(text), False)

    def opened(self, text: str, names: Collection[str], *, is_first: bool) -> str | None:
        if not self.opening or (is_first and not (self.is_the_templates or self.is_list)):
            for bare in _NAMED.finditer(text):
                if bare[1] in names and not (self.opening and text[: bare.start()].strip()):
                    return text[bare.start() :]
        return super().opened(text, names, is_first=is_first) if self.opening else None

    def read(self, text: str) -> tuple[list[Call], int] | None:
        try:
            found, end = JSON.raw_decode(text, len(text) - len(text.removeprefix(self.opening).lstrip()))
        except (ValueError, RecursionError):
            return None
        if not isinstance(found, dict | list):  # a number may go on in the next piece
            return None
        calls = [_call(one) for one in (found if isinstance(found, list) else [found])]
        return [call for call in calls if call and all(calls)], end

    def read_unfinished(self, text: str) -> list[Call]:
        found = unfinished_json(text.removeprefix(self.opening))
        objects = found if isinstance(found, list) else [found]
        is_named = isinstance(objects and objects[-1], dict) and "name" in list(objects[-1])[:-1]  # another key follows
        calls = map(_call, objects if is_named else objects[:-1])
        return list(filter(None, itertools.takewhile(bool, calls)))

    def written(self, calls: Sequence[Call]) -> str:
        texts = [json.dumps({"name": name, self.arguments_key: one}, ensure_ascii=False) for name, one in calls]
        if self.is_list:
            return f"{self.opening}[{', '.join(texts)}]{self.closing}"
        return "\n".join(f"{self.opening}\n{text}\n{self.closing}".strip() for text in texts)

    def grammar(self, tools: Sequence[ToolSchema], *, is_single: bool) -> Callable[[Then], States]:
        whole = Node({"anyOf": [self._call_node(tool) for tool in tools]})
        if self.is_list:
            whole = Node({"type": {"array"}, "items": whole, "minItems": 1} | ({"maxItems": 1} if is_single else {}))
        shapes = Shapes().possible([whole])
        usual_gap = "\n" if self.closing and not self.is_list else ""

        def states(then: Then) -> States:
            def closing() -> States:
                return blanks(literal(self.closing, then), usual_gap) if self.closing else then()

            return blanks(JsonSyntax().value(shapes, closing), usual_gap)

        return states

    def _call_node(self, tool: ToolSchema) -> Node:
        """A call is itself an object with a schema, so its keys may come in any order too."""
        properties = {"name": constant(tool.name), self.arguments_key: tool.root}
        if self.is_list:
            properties["id"] = _ID
        if not (self.opening and self.is_the_templates):
            properties["type"] = constant("function")
        return closed_object(properties, ["name", self.arguments_key] if tool.needs_arguments else ["name"])


def _call(found: Any) -> Call | None:
    """The call that an object is, if it holds a name, arguments and nothing else."""
    if not isinstance(found, dict):
        return None
    call = found["function"] if isinstance(found.get("function"), dict) else found
    name, arguments = call.get("name"), call.get("arguments", call.get("parameters")) or {}
    if isinstance(arguments, str):
        with contextlib.suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    if isinstance(name, str) and isinstance(arguments, dict) and call.keys() <= set(_KEYS):
        return Call(name, arguments)
    return None
