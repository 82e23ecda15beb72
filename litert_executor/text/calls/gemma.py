"""Calls as Gemma 4 and FunctionGemma write them: call:name{key:value}, with bare keys and a marker for quotes."""

import dataclasses
import re
from typing import Any

from litert_executor.text.calls.format import JSON, Call, CallFormat, Schemas
from litert_executor.text.calls.gemma_grammar import ValueRules
from litert_executor.text.lark import Lark, literal

_HEAD = re.compile(r"\s*call:([^{]+)(?=\{)")
# A key may hold a colon, so it ends at the one that a value follows. Each quote begins with "<".
_KEY = re.compile(r"[^{}]+?(?=:\s*(?:[<{\[\d-]|(?:true|false|null|None|True|False)\s*[,}]))")
_BLANKS, _WORD = re.compile(r"\s*"), re.compile(r"[\w.+-]+")
_PYTHON_WORDS = {"None": "null", "True": "true", "False": "false"}  # which the templates print


@dataclasses.dataclass(frozen=True)
class GemmaCalls(CallFormat):
    quote: str = ""

    @property
    def markers(self) -> list[str]:
        return [self.opening, self.closing, self.quote]

    def read(self, text: str) -> tuple[list[Call], int] | None:
        if not (head := _HEAD.match(text, len(self.opening))):
            return None
        reader = _Reader(text, head.end(), self.quote)
        try:
            return [Call(head[1].strip(), reader.value())], reader.at
        except (ValueError, RecursionError):
            return None

    def rule(self, lark: Lark, schemas: Schemas, *, is_single: bool) -> str:
        calls = (f"{literal(name)} {ValueRules(lark, self.quote, one).value(one)}" for name, one in schemas.items())
        return f'"call:" {lark.rule(" | ".join(calls))} {lark.marker(self.closing)}'


FORMATS = (
    GemmaCalls("<|tool_call>", "<tool_call|>", '<|"|>', stop="<|tool_response>"),
    GemmaCalls("<start_function_call>", "<end_function_call>", "<escape>", stop="<start_function_response>"),
)


class _Reader:
    """Raises ValueError on a value that is malformed or unfinished."""

    def __init__(self, text: str, at: int, quote: str) -> None:
        self._text, self.at, self._quote = text, at, quote

    def value(self) -> Any:
        if self._takes(self._quote):
            return self._string()
        if self._takes("{"):
            return dict(self._until("}", self._member))
        if self._takes("["):
            return self._until("]", self.value)
        word = self._match(_WORD)
        return JSON.decode(_PYTHON_WORDS.get(word, word))

    def _member(self) -> tuple[str, Any]:
        key = self._string() if self._takes(self._quote) else self._match(_KEY).rstrip()
        if not self._takes(":"):
            raise ValueError
        return key, self.value()

    def _until(self, end: str, read: Any) -> list[Any]:
        items: list[Any] = []
        while not self._takes(end):
            if items and not self._takes(","):
                raise ValueError
            items.append(read())
        return items

    def _string(self) -> str:
        begin, end = self.at, self._text.index(self._quote, self.at)
        self.at = end + len(self._quote)
        return self._text[begin:end]

    def _takes(self, mark: str) -> bool:
        self._match(_BLANKS)
        is_there = self._text.startswith(mark, self.at)
        self.at += len(mark) * is_there
        return is_there

    def _match(self, pattern: re.Pattern[str]) -> str:
        if not (found := pattern.match(self._text, self.at)):
            raise ValueError
        self.at = found.end()
        return found[0]
