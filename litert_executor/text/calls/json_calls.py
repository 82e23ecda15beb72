"""Calls as JSON objects: between tags (Qwen, Granite, SmolLM3, Hermes), in a list (Mistral) or bare (Llama 3)."""

import contextlib
import dataclasses
import json
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from litert_executor.text.calls.format import JSON, Call, CallFormat, Schemas
from litert_executor.text.lark import BLANKS, Lark, literal

_KEYS = ("name", "arguments", "parameters", "id", "type", "function")
OBJECT = re.compile(rf'\{{\s*"(?:{"|".join(_KEYS)})"')
_UNFINISHED = re.compile(r'\{\s*(?:"[a-z]{0,10})?\Z')
_NAMED = re.compile(r'\{\s*(?:"type":\s*"function",\s*)?"name"\s*:\s*"([^"]*)"')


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
                    return f'{{"name": "{bare[1]}"{text[bare.end() :]}'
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

    def written(self, calls: Sequence[Mapping[str, Any]]) -> str:
        """Calls as the model writes them, for a template that does not."""
        texts = [
            json.dumps({key: call.get(key) for key in ("name", "arguments")}, ensure_ascii=False) for call in calls
        ]
        if self.is_list:
            return f"{self.opening}[{', '.join(texts)}]{self.closing}"
        return "\n".join(f"{self.opening}\n{text}\n{self.closing}" for text in texts)

    def rule(self, lark: Lark, schemas: Schemas, *, is_single: bool) -> str:
        heads = {
            f'{{"name": {json.dumps(name, ensure_ascii=False)}, "{self.arguments_key}": ': schema
            for name, schema in schemas.items()
        }
        call = lark.rule(" | ".join(f"{literal(head)} {lark.json(schema)}" for head, schema in heads.items()))
        if self.is_list:
            call = lark.rule(f'{call} (", \\"id\\": \\"" /[a-zA-Z0-9]{{9}}/ "\\"")? "}}"')
        more = "" if is_single else f'(", " {call})*'
        body = f'"[" {call} {more} "]"' if self.is_list else f'{call} "}}"'
        return f"{BLANKS}? {body} " + (f"{BLANKS}? {lark.marker(self.closing)}" if self.closing else "")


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
