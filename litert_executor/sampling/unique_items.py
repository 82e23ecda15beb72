"""Enforces a schema's `uniqueItems`, which no grammar can, by following the JSON as it is written."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

from litert_executor.text.schema_references import resolved

_MOST_CHOICES = 1000  # of a range of integers, that are listed
_WORDS = ("true", "false", "null")


@dataclasses.dataclass(frozen=True)
class _Open:
    """An array or object that has not ended."""

    outer: "_Open | None"
    is_array: bool
    schemas: Sequence[dict[str, Any]]  # any of which it may fit
    begin: int  # of the member at hand, in the text
    key: str | None = None  # of that member, once it is known
    seen: tuple[str, ...] = ()  # the items so far


@dataclasses.dataclass(frozen=True)
class UniqueItems:
    """The state after some text. A grammar has made sure that the text is the start of some JSON."""

    root: dict[str, Any]
    text: str = ""
    inner: _Open | None = None
    is_in_string: bool = False
    is_escaped: bool = False

    def after(self, more: str) -> "UniqueItems | None":
        """None if an item has repeated, or can no longer do anything else."""
        text, inner, is_in_string, is_escaped = self.text + more, self.inner, self.is_in_string, self.is_escaped
        for at, character in enumerate(more, start=len(self.text)):
            if is_in_string:
                is_in_string, is_escaped = is_escaped or character != '"', not is_escaped and character == "\\"
            elif character == '"':
                is_in_string = True
            elif character in "[{":
                inner = _Open(inner, character == "[", self._members(inner), at + 1)
            elif inner and character == ":":
                inner = dataclasses.replace(inner, key=json.loads(text[inner.begin : at]))
            elif inner and character in ",]}":
                item = _canonical(text[inner.begin : at]) if inner.is_array else ""
                if item in inner.seen and _is_unique(inner):
                    return None
                following = dataclasses.replace(inner, begin=at + 1, key=None, seen=(*inner.seen, item))
                inner = following if character == "," else inner.outer
        if inner and _is_unique(inner) and not self._can_differ(inner, text[inner.begin :].strip(" \n"), is_in_string):
            return None
        return UniqueItems(self.root, text, inner, is_in_string, is_escaped)

    def _can_differ(self, array: _Open, start: str, is_in_string: bool) -> bool:
        """Whether an item with this start can be a new one."""
        choices = [_choices(schema) for schema in self._members(array) if not schema.keys() & {"$ref", "anyOf"}]
        if choices and all(choices):
            return any(one.startswith(start) and _canonical(one) not in array.seen for some in choices for one in some)
        if start and not is_in_string and (words := [word for word in _WORDS if word.startswith(start)]):
            return words[0] not in array.seen
        is_whole = not is_in_string and start.endswith(('"', "]", "}"))
        return not (is_whole and _canonical(start) in array.seen)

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
    return first[len(outer.seen)] if len(outer.seen) < len(first) else rest


def _is_unique(part: _Open) -> bool:
    return part.is_array and any(schema.get("uniqueItems") for schema in part.schemas)


def _choices(schema: dict[str, Any]) -> list[str]:
    """The texts of all the values of a schema, if they are few."""
    values = schema.get("enum", [schema["const"]] if "const" in schema else [])
    if not values and schema.get("type") == "boolean":
        values = [True, False]
    if not values and schema.get("type") == "integer" and schema.keys() >= {"minimum", "maximum"}:
        numbers = range(int(schema["minimum"]), int(schema["maximum"]) + 1)
        values = numbers if len(numbers) <= _MOST_CHOICES else []
    return [json.dumps(value, ensure_ascii=False) for value in values]


def _canonical(item: str) -> str:
    """One text for all equal values, such as 1 and 1.0."""
    return json.dumps(json.loads(item, parse_int=float), sort_keys=True) if item.strip() else ""
