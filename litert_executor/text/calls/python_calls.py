"""Calls in Python, such as add(a=1, b='x'): in a list for LFM2 and LFM2.5, and in a code block for Gemma 3 and 3n."""

import contextlib
import dataclasses
import re
from collections.abc import Sequence
from typing import Any

from litert_executor.structured.grammar import States, Then, blanks, literal, unusual
from litert_executor.structured.python_syntax import CallSyntax
from litert_executor.structured.tool_schemas import ToolSchema
from litert_executor.text.calls.format import Call, CallFormat, check_names, keyword_arguments
from litert_executor.text.calls.values import ArgumentReader

# Templates write a name as it is, so it need not be one that Python would take, as `get-time` and `from` are not.
_NAME = re.compile(r"[^()\[\]]+(?=\()")
_KEYWORD = re.compile(r"[^=]+(?==)")
_MODULE = "default_api."  # which Gemma may put before a tool's name
_PRINT = re.compile(r"\s*print\((?=[^=()]+\()")  # around a call, and not a tool of that name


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
        return f"{self.opening}[{', '.join(map(_written, calls))}]{self.closing}"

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


@dataclasses.dataclass(frozen=True)
class CodeBlockCalls(CallFormat):
    """Each line of the block is a call, a call inside `print`, or a list of calls."""

    LAST_CHARACTERS = "`"

    @property
    def markers(self) -> list[str]:
        return []  # an answer may have code blocks of its own

    def read(self, text: str) -> tuple[list[Call], int] | None:
        reader = _Reader(text, len(self.opening))
        calls = []
        try:
            while not reader.skip(self.closing):
                calls += reader.line()
        except (ValueError, RecursionError):
            return None
        return calls, reader.position - len(self.closing)

    def read_unfinished(self, text: str) -> list[Call]:
        reader = _Reader(text, len(self.opening), is_lenient=True)
        calls = []
        with contextlib.suppress(ValueError, RecursionError):
            while not reader.skip(self.closing):
                calls += reader.line()
        return calls

    def written(self, calls: Sequence[Call]) -> str:
        return self.opening + "".join(f"{_written(call)}\n" for call in calls) + self.closing

    def grammar(self, tools: Sequence[ToolSchema], then: Then, *, is_single: bool) -> States:
        check_names(self, tools)
        syntax = CallSyntax()

        def any_call(after: Then) -> States:
            def call(tool: ToolSchema) -> States:
                return literal(tool.name, lambda: blanks(syntax.arguments(tool.schema.root_shapes, after)))

            calls = [state for tool in tools for state in call(tool)]
            return [*calls, *unusual(literal(_MODULE, lambda: calls))]

        def after_line() -> States:
            return blanks([*literal(self.closing, then), *([] if is_single else line)], "\n")

        def after_item() -> States:
            return blanks([*syntax.comma([] if is_single else item, list_end), *list_end])

        list_end = literal("]", after_line)
        item = any_call(after_item)
        printed = literal("print(", lambda: any_call(lambda: literal(")", after_line)))
        line = [*any_call(after_line), *unusual([*printed, *literal("[", lambda: blanks(item))])]
        return blanks(line)


LFM = PythonCalls("<|tool_call_start|>", "<|tool_call_end|>")
TOOL_CODE = CodeBlockCalls("```tool_code\n", "```")


def _written(call: Call) -> str:
    return f"{call.name}({', '.join(f'{key}={value!r}' for key, value in keyword_arguments(call).items())})"


class _Reader(ArgumentReader):
    def line(self) -> list[Call]:
        """The calls in the next line of a code block."""
        if self.skip("["):
            calls = self.until("]", self._call)
        elif _PRINT.match(self.text, self.position):
            self.match(_PRINT)
            calls = self.until(")", self._call)
        else:
            calls = [self._call()]
        return [call._replace(name=call.name.removeprefix(_MODULE)) for call in calls]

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
