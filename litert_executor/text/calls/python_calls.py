"""Calls as LFM2 and LFM2.5 write them: a Python list, such as [add(a=1, b='x'), wait()], between two markers."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

from litert_executor.structured.grammar import States, Then, blanks, literal
from litert_executor.structured.python_syntax import CallSyntax
from litert_executor.structured.tool_schemas import ToolSchema
from litert_executor.text.calls.format import Call, CallFormat, check_names, keyword_arguments
from litert_executor.text.calls.values import ArgumentReader

OPENING = "<|tool_call_start|>"
CLOSING = "<|tool_call_end|>"
# Templates write a name as it is, so it need not be one that Python would take, as `get-time` and `from` are not.
_NAME = re.compile(r"[^()\[\]]+(?=\()")
_KEYWORD = re.compile(r"[^=]+(?==)")


@dataclasses.dataclass(frozen=True)
class PythonCalls(CallFormat):
    def read(self, text: str) -> tuple[list[Call], int] | None:
        reader = _Reader(text, len(self.opening))
        try:
            return reader.calls(), reader.position
        except (ValueError, RecursionError):
            return None

    def read_unfinished(self, text: str) -> list[Call]:
        try:
            return _Reader(text, len(self.opening), is_lenient=True).calls()
        except (ValueError, RecursionError):
            return []

    def written(self, calls: Sequence[Call]) -> str:
        texts = []
        for call in calls:
            arguments = ", ".join(f"{key}={value!r}" for key, value in keyword_arguments(call).items())
            texts.append(f"{call.name}({arguments})")
        return f"{self.opening}[{', '.join(texts)}]{self.closing}"

    def grammar(self, tools: Sequence[ToolSchema], then: Then, *, is_single: bool) -> States:
        check_names(self, tools)
        syntax = CallSyntax()
        ending = literal("]", lambda: blanks(literal(self.closing, then)))

        def call(tool: ToolSchema) -> States:
            return literal(tool.name, lambda: blanks(syntax.arguments(tool.schema.root_shapes, after_call)))

        def after_call() -> States:
            return blanks([*syntax.comma([] if is_single else any_call, ending), *ending])

        any_call = [state for tool in tools for state in call(tool)]
        return blanks(literal("[", lambda: blanks(any_call)))


class _Reader(ArgumentReader):
    def calls(self) -> list[Call]:
        self.expect("[")
        return self.until("]", self._call)

    def _call(self) -> Call:
        name = self.match(_NAME).rstrip()
        self.expect("(")
        return Call(name, dict(self.until(")", self._argument)))

    def _argument(self) -> tuple[str, Any]:
        keyword = self.match(_KEYWORD).rstrip()
        self.expect("=")
        return keyword, self.value()
