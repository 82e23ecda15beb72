"""Enforces a schema's `uniqueItems`, which no grammar can, by following the JSON as it is written."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

from litert_executor.sampling.grammar import Grammar
from litert_executor.text.schema_references import resolved

_QUOTE, _ESCAPE, _COLON, _COMMA, _ARRAY = b'"\\:,['


@dataclasses.dataclass(frozen=True)
class _Open:
    """An array or object that has not ended."""

    outer: "_Open | None"
    is_array: bool
    schemas: Sequence[dict[str, Any]]  # any of which it may fit
    begin: int  # of the member at hand, in the text
    key: str | None = None  # of that member, once it is known
    items: tuple[tuple[bytes, str], ...] = ()  # so far, each as it was written and in its canonical form

    @property
    def is_unique(self) -> bool:
        return self.is_array and any(schema.get("uniqueItems") for schema in self.schemas)


@dataclasses.dataclass(frozen=True)
class UniqueItems:
    """The state after some text. A grammar has made sure that the text is the start of some JSON."""

    root: dict[str, Any]
    text: bytes = b""
    inner: _Open | None = None
    is_in_string: bool = False
    is_escaped: bool = False

    def after(self, more: bytes) -> "UniqueItems | None":
        """None if an item has repeated."""
        text, inner, is_in_string, is_escaped = self.text + more, self.inner, self.is_in_string, self.is_escaped
        for at, byte in enumerate(more, start=len(self.text)):
            if is_in_string:
                is_in_string, is_escaped = is_escaped or byte != _QUOTE, not is_escaped and byte == _ESCAPE
            elif byte == _QUOTE:
                is_in_string = True
            elif byte in b"[{":
                inner = _Open(inner, byte == _ARRAY, self._members(inner), at + 1)
            elif inner and byte == _COLON:
                inner = dataclasses.replace(inner, key=json.loads(text[inner.begin : at]))
            elif inner and byte in b",]}":
                item = text[inner.begin : at].strip() if inner.is_unique else b""
                canonical = item and json.dumps(json.loads(item, parse_int=float), sort_keys=True)  # 1 is 1.0
                if canonical and any(canonical == other for _, other in inner.items):
                    return None
                items = (*inner.items, (item, canonical or ""))
                inner = (
                    dataclasses.replace(inner, begin=at + 1, key=None, items=items) if byte == _COMMA else inner.outer
                )
        return UniqueItems(self.root, text, inner, is_in_string, is_escaped)

    def allows(self, token: int, grammar: Grammar) -> bool:
        """Whether the text can go on from this token without a repeat.

        While an item is still the start of an earlier one, the grammar's tokens are searched for one that parts them.
        """
        waiting, tried = [([token], self.after(grammar.bytes_of(token)))], set[bytes]()
        while waiting:
            path, state = waiting.pop()
            if state and not state._may_repeat():
                return True
            if state and state.text not in tried:
                tried.add(state.text)
                with grammar.after(path):
                    following = grammar.allowed_tokens()
                for next_token in following:
                    if (reached := state.after(grammar.bytes_of(next_token))) and not reached._may_repeat():
                        return True
                    waiting.append(([*path, next_token], reached))
        return False

    def _may_repeat(self) -> bool:
        part = self.inner
        while part:
            if part.is_unique and any(item.startswith(self.text[part.begin :].strip()) for item, _ in part.items):
                return True
            part = part.outer
        return False

    def _members(self, outer: _Open | None) -> list[dict[str, Any]]:
        """The schemas that the value at hand may fit, with all that they refer to."""
        waiting: list[Any] = [self.root] if outer is None else [_member(one, outer) for one in outer.schemas]
        found: dict[int, dict[str, Any]] = {}
        while waiting:
            if isinstance(schema := waiting.pop(), dict) and id(schema) not in found:
                found[id(schema)] = schema
                waiting += [one for key in ("anyOf", "oneOf", "allOf") for one in schema.get(key, ())]
                waiting += [resolved(schema["$ref"], self.root)] if "$ref" in schema else []
        return list(found.values())


def _member(schema: dict[str, Any], outer: _Open) -> Any:
    if not outer.is_array:
        matching = {"anyOf": list(schema.get("patternProperties", {}).values())}
        other = matching if matching["anyOf"] else schema.get("additionalProperties")
        return schema.get("properties", {}).get(outer.key, other)
    first, rest = schema.get("prefixItems", ()), schema.get("items")
    if isinstance(rest, list):  # as older drafts have it
        first, rest = rest, schema.get("additionalItems")
    return first[len(outer.items)] if len(outer.items) < len(first) else rest
