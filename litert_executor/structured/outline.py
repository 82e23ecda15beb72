"""The format note: a line in the prompt that tells the model what form its answer must have.

Small models follow an outline of a value better than they follow its JSON schema.
"""

import dataclasses
import functools
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from litert_executor.structured.nodes import NOTHING, Node
from litert_executor.structured.schema import Schema, read_answer_schema

_MOST_DEPTH = 30  # subschemas. A schema that is deeper, or recursive, is shown as it is.
_SCALARS = {"integer": "an integer", "number": "a number", "boolean": "true or false", "string": "a JSON string"}
_REMARKS = (
    *("format", "pattern", "minLength", "maxLength", "minItems", "maxItems", "uniqueItems"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
)


class _NoOutlineError(Exception):
    """The outline would be too deep, or longer than the schema."""


def choices_note(choices: Sequence[str]) -> str:
    is_ambiguous = any("," in choice or " or " in choice for choice in choices)
    *others, last = map(_json, choices) if is_ambiguous else choices
    return f"Answer with {', '.join(others)} or {last}." if others else f"Answer with {last}."


def regex_note(regex: str) -> str:
    return f"Answer with only text that matches this regex: {regex}"


def schema_note(text: str, schema: Schema | None = None) -> str:
    """The note for a JSON schema. `schema` is the same text, compiled, if the caller has that already."""
    return _schema_note(text, schema.root) if schema else _cached_schema_note(text)


@functools.lru_cache(maxsize=4)
def _cached_schema_note(text: str) -> str:
    """The note for a schema's text. To count a history's tokens, callers render it many times with one schema."""
    return _schema_note(text, read_answer_schema(text).root)


def _schema_note(schema: str, root: Node) -> str:
    try:
        outline = _Outliner(longest=len(schema) + 100).outline(root)
    except _NoOutlineError:
        return f"Answer in JSON that fits this schema: {schema}"
    kind, space, remarks = outline.partition(" ")
    if kind in _SCALARS and root.source.get("type") == kind:
        return f"Answer with only {_SCALARS[kind]}{space}{remarks}."
    return "Answer in JSON." if outline in ("any", "object") else f"Answer in JSON of this form: {outline}"


@dataclasses.dataclass(frozen=True)
class _Outliner:
    """Writes a schema as an outline of up to `longest` characters."""

    longest: int
    depth: int = 0

    def outline(self, node: Node) -> str:
        """An outline such as `{"name": string, "age": integer (minimum 0)}`."""
        if self.depth > _MOST_DEPTH:
            raise _NoOutlineError
        written = [part for part in node.get("allOf", ()) if part.source]  # the others stand for a const or a format
        branches = node.get("anyOf") or node.get("oneOf") or ()
        forms = [
            self._joined(" & ", map(self._inner, written)),
            self._own_form(node),
            self._joined(" | ", map(self._inner, branches)),
        ]
        text = " & ".join(filter(None, forms)) or "any"

        remarks = [f"{keyword} {node.source[keyword]}" for keyword in _REMARKS if keyword in node.source]
        if node.source.get("description"):
            remarks.append(str(node.source["description"]))
        return f"{text} ({'; '.join(remarks)})" if remarks else text

    def _own_form(self, node: Node) -> str:
        if "const" in node.source:
            return _json(node.source["const"])
        if "enum" in node.source:
            return " | ".join(map(_json, node.source["enum"]))
        members = self._joined(", ", self._members(node))
        items = self._joined(", ", self._items(node))
        containers = {}
        if members:
            containers["object"] = "{" + members + "}"
        if items:
            containers["array"] = f"[{items}]"
        types = node.source.get("type", list(containers))
        return " | ".join(containers.get(kind, kind) for kind in ([types] if isinstance(types, str) else types))

    def _members(self, node: Node) -> Iterator[str]:
        properties = node.get("properties", {})
        required = dict.fromkeys(node.get("required", ()))
        for name, part in properties.items():
            if part is not NOTHING:
                yield f"{_json(name)}: {self._inner(part)}{'' if name in required else ' (optional)'}"
        if not (node.get("anyOf") or node.get("oneOf")):  # whose branches say what these are
            yield from (f"{_json(name)}: any" for name in required if name not in properties)
        others = node.get("additionalProperties", NOTHING)
        if others is not NOTHING and others.keywords:
            yield f"any key: {self._inner(others)}"

    def _items(self, node: Node) -> Iterator[str]:
        yield from map(self._inner, node.get("prefixItems", ()))
        if node.get("items", NOTHING) is not NOTHING:
            yield f"{self._inner(node['items'])}, ..."

    def _inner(self, node: Node) -> str:
        return _Outliner(self.longest, self.depth + 1).outline(node)

    def _joined(self, separator: str, parts: Iterable[str]) -> str:
        """Joins parts, but gives up early: many references to one subschema can make an outline exponentially long."""
        text = ""
        for part in parts:
            text += separator + part if text else part
            if len(text) > self.longest:
                raise _NoOutlineError
        return text


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
