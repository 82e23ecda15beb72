"""Tells a model the form of its answer. Small models follow an outline of a value better than its JSON schema."""

import functools
import json
from collections.abc import Sequence
from typing import Any

from litert_executor.structured.nodes import NOTHING, Node
from litert_executor.structured.schema import read_schema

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


@functools.lru_cache(maxsize=4)
def schema_note(schema: str) -> str:
    root = read_schema(schema, "The json_schema", "json_schema").root
    try:
        outline = _outline(root, 0, len(schema) + 100)
    except _NoOutlineError:
        return f"Answer in JSON that fits this schema: {schema}"
    kind, space, remarks = outline.partition(" ")
    if kind in _SCALARS and root.source.get("type") == kind:
        return f"Answer with only {_SCALARS[kind]}{space}{remarks}."
    return "Answer in JSON." if outline in ("any", "object") else f"Answer in JSON of this form: {outline}"


def _outline(node: Node, depth: int, longest: int) -> str:
    """Such as `{"name": string, "age": integer (minimum 0)}`."""
    if depth > _MOST_DEPTH:
        raise _NoOutlineError

    def joined(parts: Any, separator: str) -> str:
        text = ""
        for label, part, remark in parts:
            text += f"{separator if text else ''}{label}{_outline(part, depth + 1, longest)}{remark}"
            if len(text) > longest:
                raise _NoOutlineError
        return text

    given = node.source
    types = [given["type"]] if isinstance(given.get("type"), str) else given.get("type", [])
    branches = node.get("anyOf") or node.get("oneOf")
    members = [
        (f"{_json(name)}: ", part, "" if name in node.get("required", ()) else " (optional)")
        for name, part in node.get("properties", {}).items()
    ]
    unlisted = [name for name in node.get("required", ()) if name not in node.get("properties", ())]
    members += [] if branches else [(f"{_json(name)}: ", Node(), "") for name in unlisted]
    others = node.get("additionalProperties")
    members += [("any key: ", others, "")] if others and others.keywords else []
    members = [member for member in members if member[1] is not NOTHING]
    items = [("", part, "") for part in node.get("prefixItems", ())]
    items += [("", node["items"], ", ...")] if node.get("items") not in (None, NOTHING) else []

    forms = [joined([("", part, "") for part in node.get("allOf", ()) if part.source], " & ")]
    if "const" in given or "enum" in given:
        forms.append(" | ".join(map(_json, [given["const"]] if "const" in given else given["enum"])))
    elif members or items:
        detailed = {"object": f"{{{joined(members, ', ')}}}"} if members else {}
        detailed |= {"array": f"[{joined(items, ', ')}]"} if items else {}
        forms.append(" | ".join(detailed.get(kind, kind) for kind in types or detailed))
    else:
        forms.append(" | ".join(types))
    forms.append(joined([("", part, "") for part in branches or ()], " | "))
    remarks = [f"{key} {given[key]}" for key in _REMARKS if key in given]
    remarks += [str(given["description"])] if given.get("description") else []
    text = " & ".join(filter(None, forms)) or "any"
    return f"{text} ({'; '.join(remarks)})" if remarks else text


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
