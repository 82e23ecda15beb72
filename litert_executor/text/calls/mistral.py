"""Calls as Mistral's newer models write them: [TOOL_CALLS]name[CALL_ID]id[ARGS]{...}, perhaps without the id."""

import dataclasses
import json
import re
from collections.abc import Sequence

from litert_executor.structured.grammar import States, Then, blanks, literal
from litert_executor.structured.strings import Pattern, Strings
from litert_executor.structured.syntax import JsonSyntax, whole_text
from litert_executor.structured.tool_schemas import ToolSchema
from litert_executor.text.calls.format import JSON, Call, CallFormat, call_id, unfinished_json

OPENING = "[TOOL_CALLS]"
ID = "[CALL_ID]"
ARGUMENTS = "[ARGS]"
_HEAD = re.compile(r"\[TOOL_CALLS\]\s*([^\[]+)(?:\[CALL_ID\][^\[]*)?\[ARGS\]\s*(?=\{)")


@dataclasses.dataclass(frozen=True)
class MistralCalls(CallFormat):
    has_ids: bool = False

    @property
    def markers(self) -> list[str]:
        return [OPENING, ID, ARGUMENTS]

    def read(self, text: str) -> tuple[list[Call], int] | None:
        head = _HEAD.match(text)
        if not head:
            return None
        try:
            arguments, end = JSON.raw_decode(text, head.end())
        except (ValueError, RecursionError):
            return None
        return [Call(head[1].strip(), arguments)], end

    def read_unfinished(self, text: str) -> list[Call]:
        head = _HEAD.match(text)
        return [Call(head[1].strip(), unfinished_json(text[head.end() :]) or {})] if head else []

    def written(self, calls: Sequence[Call]) -> str:
        texts = []
        for index, (name, arguments) in enumerate(calls):
            id_part = ID + call_id(index) if self.has_ids else ""
            texts.append(f"{OPENING}{name}{id_part}{ARGUMENTS}{json.dumps(arguments, ensure_ascii=False)}")
        return "".join(texts)

    def grammar(self, tools: Sequence[ToolSchema], then: Then, *, is_single: bool) -> States:
        ids = Strings(pattern=Pattern.of_regex("[a-zA-Z0-9]{9}"))

        def call(tool: ToolSchema) -> States:
            def arguments() -> States:
                return literal(ARGUMENTS, lambda: blanks(JsonSyntax().value(tool.schema.root_shapes, then)))

            def after_name() -> States:
                return literal(ID, lambda: whole_text(ids, arguments)) if self.has_ids else arguments()

            return literal(tool.name, after_name)

        return blanks([state for tool in tools for state in call(tool)])
