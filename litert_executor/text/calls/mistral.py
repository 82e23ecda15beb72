"""Calls as Mistral's newer models write them: [TOOL_CALLS]name[CALL_ID]id[ARGS]{...}, perhaps without the id."""

import dataclasses
import re

from litert_executor.text.calls.format import JSON, Call, CallFormat, Schemas
from litert_executor.text.lark import Lark, literal

OPENING, ID, ARGUMENTS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
_HEAD = re.compile(r"\[TOOL_CALLS\]\s*([^\[]+)(?:\[CALL_ID\][^\[]*)?\[ARGS\]\s*(?=\{)")


@dataclasses.dataclass(frozen=True)
class MistralCalls(CallFormat):
    has_ids: bool = False

    @property
    def markers(self) -> list[str]:
        return [OPENING, ID, ARGUMENTS]

    def read(self, text: str) -> tuple[list[Call], int] | None:
        if not (head := _HEAD.match(text)):
            return None
        try:
            arguments, end = JSON.raw_decode(text, head.end())
        except (ValueError, RecursionError):
            return None
        return [Call(head[1].strip(), arguments)], end

    def rule(self, lark: Lark, schemas: Schemas, *, is_single: bool) -> str:
        between = f"{lark.marker(ID)} /[a-zA-Z0-9]{{9}}/ " * self.has_ids + lark.marker(ARGUMENTS)
        return lark.rule(" | ".join(f"{literal(name)} {between} {lark.json(one)}" for name, one in schemas.items()))
