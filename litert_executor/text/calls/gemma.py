"""Calls as Gemma 4 and FunctionGemma write them: call:name{key:value}, with bare keys and a marker for quotes."""

import dataclasses
import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from litert_executor.structured.containers import Frame, Goal
from litert_executor.structured.grammar import States, Then, blanks, literal
from litert_executor.structured.python_syntax import LiteralSyntax
from litert_executor.structured.syntax import Done, JsonSyntax, StringSyntax, characters
from litert_executor.structured.tool_schemas import ToolSchema
from litert_executor.text.calls.format import Call, CallFormat
from litert_executor.text.calls.values import ValueReader
from litert_executor.text.markers import partial_start

_HEAD = re.compile(r"\s*call:([^{]+)(?=\{)")
# A key may hold a colon, so it ends at the one that a value follows. Each quote begins with "<".
_KEY = re.compile(r"[^{}]+?(?=:\s*(?:[<{\[\d-]|(?:true|false|null|None|True|False)\s*[,}]))")
_BARE_KEY = re.compile(r"[^\s{}<,:](?:[^\n{}<,:]|:(?![\s\[\d:-]|true|false|null|None|True|False))*")


@dataclasses.dataclass(frozen=True)
class GemmaCalls(CallFormat):
    quote: str = ""  # the marker on both sides of a string

    @property
    def markers(self) -> list[str]:
        return [self.opening, self.closing, self.quote]

    def read(self, text: str) -> tuple[list[Call], int] | None:
        head = _HEAD.match(text, len(self.opening))
        if not head:
            return None
        reader = _Reader(text, head.end(), self.quote)
        try:
            return [Call(head[1].strip(), reader.value())], reader.position
        except (ValueError, RecursionError):
            return None

    def read_unfinished(self, text: str) -> list[Call]:
        head = _HEAD.match(text, len(self.opening))
        if not head:
            return []
        reader = _Reader(text[: partial_start(text, [self.quote])], head.end(), self.quote, is_lenient=True)
        return [Call(head[1].strip(), reader.value())]

    def written(self, calls: Sequence[Call]) -> str:
        return "".join(f"{self.opening}call:{name}{self.spelled(arguments)}{self.closing}" for name, arguments in calls)

    def grammar(self, tools: Sequence[ToolSchema], then: Then, *, is_single: bool) -> States:
        syntax = _Syntax(self.quote)
        closing = blanks(literal(self.closing, then))

        def call(tool: ToolSchema) -> States:
            return literal(f"call:{tool.name}", lambda: blanks(syntax.value(tool.schema.root_shapes, lambda: closing)))

        return blanks([state for tool in tools for state in call(tool)])

    def spelled(self, value: Any) -> str:
        if isinstance(value, dict):
            return "{" + ",".join(f"{key}:{self.spelled(member)}" for key, member in value.items()) + "}"
        if isinstance(value, list):
            return "[" + ",".join(map(self.spelled, value)) + "]"
        return self.quote + value + self.quote if isinstance(value, str) else json.dumps(value)


GEMMA_4 = GemmaCalls("<|tool_call>", "<tool_call|>", '<|"|>', stop="<|tool_response>")
FUNCTION_GEMMA = GemmaCalls(
    "<start_function_call>", "<end_function_call>", "<escape>", stop="<start_function_response>"
)


class _Syntax(JsonSyntax):
    """The grammar of a call's arguments."""

    WORDS = LiteralSyntax.WORDS  # the templates print Python's
    SPACE = ""

    def __init__(self, quote: str) -> None:
        self._quote = quote

    def string(self, goals: Sequence[Goal], done: Done, guess: Callable[[str], str] = lambda text: "") -> States:
        def ending(text: str, met: Sequence[Goal]) -> States:
            return literal(self._quote, lambda: done(text, met))

        syntax = StringSyntax(ending, is_spellable=lambda text: not text.endswith(self._quote), guess=guess)
        return literal(self._quote, lambda: characters(syntax, goals))

    def key(self, frame: Frame, done: Done) -> States:
        readable = [name for name in frame.names if self._is_readable(name)]
        unreadable = set(frame.names).difference(readable)

        def is_bare(text: str) -> bool:
            """Whether the reader will find the end of a key that begins so. Any other key needs quotes."""
            return bool(_BARE_KEY.fullmatch(text)) or any(name.startswith(text) for name in readable)

        def ending(text: str, met: Sequence[Goal]) -> States:
            return done(text, met) if self._is_readable(text) else []

        bare = StringSyntax(ending, is_spellable=is_bare, guess=frame.likely_key)
        goals = [Goal(goal.shape, goal.excluded | unreadable) for goal in frame.key_goals]
        return [*characters(bare, goals), *self.string(frame.key_goals, done)]

    def _is_readable(self, key: str) -> bool:
        """Whether `_Reader` gives this key back if it is written without quotes."""
        found = _KEY.match(f"{key}:0")
        return bool(found and found[0] == key.strip() == key and not key.startswith(self._quote))


class _Reader(ValueReader):
    """Parses a call's arguments."""

    def __init__(self, text: str, position: int, quote: str, *, is_lenient: bool = False) -> None:
        super().__init__(text, position, is_lenient=is_lenient)
        self._quote = quote

    def string(self) -> str | None:
        if not self.skip(self._quote):
            return None
        text = self.text + self._quote if self.is_lenient else self.text
        begin = self.position
        end = text.index(self._quote, begin)
        self.position = min(end + len(self._quote), len(self.text))
        return text[begin:end]

    def key(self) -> str:
        quoted = self.string()
        return self.match(_KEY).rstrip() if quoted is None else quoted
