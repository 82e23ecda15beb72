"""Rewrites a JSON schema into one that llguidance 1.9 can compile. It allows no value that the old one forbade."""

import re
from collections.abc import Mapping
from typing import Any

from litert_executor.errors import OptionError
from litert_executor.sampling import schema_faults
from litert_executor.text.schema_references import resolved

_FORMATS = {
    "date-time",
    "time",
    "date",
    "duration",
    "email",
    "hostname",
    "ipv4",
    "ipv6",
    "uuid",
    "uri",
}  # it knows these
_UUID = "^[0-9a-f]{{8}}-[0-9a-f]{{4}}-{}[0-9a-f]{{3}}-[89ab][0-9a-f]{{3}}-[0-9a-f]{{12}}$"  # of one version
_LOOK_AROUND = re.compile(r"(?<!\\)\(\?<?[=!]")
# The keywords whose values are schemas, lists of them, or maps to them.
_ONE = ("items", "additionalItems", "additionalProperties")
_LISTS = ("anyOf", "allOf", "oneOf", "prefixItems", "items")
_MAPS = ("properties", "patternProperties", "$defs", "definitions")


def compilable(schema: Mapping[str, Any], *, keeps_unique_items: bool) -> dict[str, Any]:
    """Unless it `keeps_unique_items`, which llguidance refuses, the caller must enforce that keyword itself."""

    def rewritten(part: Any) -> Any:
        if not isinstance(part, dict):
            return part
        if fault := schema_faults.too_large(part):
            raise OptionError(f"The json_schema cannot be used: {fault}. Simplify it.", option="json_schema")
        part = _without_property_names(_with_known_format(dict(part)), schema)
        if not (keeps_unique_items and part.get("uniqueItems")):
            part.pop("uniqueItems", None)
        if isinstance(branches := part.get("anyOf"), list):  # pydantic's Decimal has such a branch, beside a number
            part["anyOf"] = [branch for branch in branches if not _looks_around(branch)] or branches
        for key, value in part.items():
            if key in _LISTS and isinstance(value, list):
                part[key] = [rewritten(one) for one in value]
            elif key in _MAPS and isinstance(value, dict):
                part[key] = {name: rewritten(one) for name, one in value.items()}
            elif key in _ONE:
                part[key] = rewritten(value)
        return part

    try:
        return rewritten(dict(schema))
    except RecursionError:
        raise OptionError("The json_schema is nested too deeply. Flatten it.", option="json_schema") from None


def arguments_schema(tool: Mapping[str, Any]) -> dict[str, Any]:
    """A tool's arguments are an object, and only those that it lists, unless it says that there may be others."""
    given = tool["function"].get("parameters")
    schema = dict(given if isinstance(given, dict) else {}) | {"type": "object"}
    listed, required = schema.get("properties"), schema.get("required", [])
    is_plain = not schema.keys() & {"allOf", "anyOf", "oneOf", "$ref", "patternProperties"}
    if is_plain and isinstance(listed, dict) and isinstance(required, list) and all(map(list(listed).count, required)):
        schema.setdefault("additionalProperties", False)
    return compilable(schema, keeps_unique_items=True)


def _with_known_format(part: dict[str, Any]) -> dict[str, Any]:
    """A format that llguidance does not know only annotates, as the specification has it."""
    if isinstance(name := part.get("format"), str) and name not in _FORMATS:
        del part["format"]
        if re.fullmatch("uuid[1-8]", name):
            part.setdefault("pattern", _UUID.format(name[-1]))
    return part


def _without_property_names(part: dict[str, Any], root: Any) -> dict[str, Any]:
    """Keys from an enum become optional properties."""
    names = part.get("propertyNames")
    if isinstance(names, dict) and names.keys() == {"$ref"} and isinstance(names["$ref"], str):
        names = resolved(names["$ref"], root)
    is_enum = isinstance(names, dict) and names.keys() - {"title", "description", "type"} == {"enum"}
    if is_enum and names and isinstance(names["enum"], list) and not part.keys() & {"properties", "patternProperties"}:
        keys = [key for key in names["enum"] if isinstance(key, str) and names.get("type", "string") == "string"]
        values = part.get("additionalProperties", True)
        del part["propertyNames"]
        part |= {"properties": dict.fromkeys(keys, values), "additionalProperties": False}
    return part


def _looks_around(branch: Any) -> bool:
    return isinstance(branch, dict) and bool(_LOOK_AROUND.search(str(branch.get("pattern", ""))))
