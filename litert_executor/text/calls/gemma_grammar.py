"""A JSON schema as a grammar for Gemma's values. llguidance's own compiler writes only JSON."""

from collections.abc import Mapping
from typing import Any

from litert_executor.text.lark import Lark, literal, regex
from litert_executor.text.schema_references import resolved

_ANY_TYPE = ("string", "number", "boolean", "null", "array", "object")
_NUMBER_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_NOT_ENFORCED = {
    *("allOf", "oneOf", "not", "if", "contains", "uniqueItems", "unevaluatedItems", "unevaluatedProperties"),
    *("patternProperties", "propertyNames", "minProperties", "maxProperties", "dependentRequired", "dependentSchemas"),
}
_ANY_TEXT = "(?s:.*)"


class ValueRules:
    def __init__(self, lark: Lark, quote: str, root: Mapping[str, Any]) -> None:
        self._lark, self._quote, self._root = lark, quote, root
        self._named: dict[str, str] = {}  # the rules of references, which may be recursive; "" is any value

    def value(self, schema: Any) -> str:
        """The name of a rule for the values of a schema."""
        if not isinstance(schema, Mapping) or not schema:
            return self._once("", {"type": _ANY_TYPE})
        self._lark.unenforced |= _NOT_ENFORCED & schema.keys()
        if isinstance(reference := schema.get("$ref"), str):
            if (target := resolved(reference, self._root)) is None:
                self._lark.unenforced.add("$ref")
            return self._once(reference, target)
        if "const" in schema or schema.get("enum"):
            return self._lark.rule(" | ".join(map(self._constant, schema.get("enum") or [schema["const"]])))
        if branches := schema.get("anyOf") or schema.get("oneOf"):
            shared = {key: one for key, one in schema.items() if key not in ("anyOf", "oneOf")}
            merged = (shared | branch if isinstance(branch, dict) else shared for branch in branches)
            return self._lark.rule(" | ".join(map(self.value, merged)))
        kinds = schema.get("type", _ANY_TYPE)
        kinds = [kinds] if isinstance(kinds, str) else kinds
        return self._lark.rule(" | ".join(self._typed(kind, schema) for kind in kinds))

    def _once(self, key: str, schema: Any) -> str:
        if key not in self._named:
            self._named[key] = self._lark.new_name()
            self._lark.rule(self.value(schema), self._named[key])
        return self._named[key]

    def _typed(self, kind: str, schema: Mapping[str, Any]) -> str:
        if kind == "string":
            return self._string(schema)
        if kind == "array":
            return self._array(schema)
        if kind == "object":
            return self._object(schema)
        return self._lark.json({"type": kind} | {key: schema[key] for key in _NUMBER_BOUNDS if key in schema})

    def _string(self, schema: Mapping[str, Any]) -> str:
        least, most = int(schema.get("minLength", 0)), schema.get("maxLength")
        text = f"/(?s:.){{{least},{'' if most is None else int(most)}}}/"
        text += f" & ~(/{_ANY_TEXT}/ {literal(self._quote)} /{_ANY_TEXT}/)"
        if pattern := schema.get("pattern"):
            inner = pattern.removeprefix("^").removesuffix("$")
            ends = ("" if is_anchored else _ANY_TEXT for is_anchored in (pattern[0] == "^", pattern[-1] == "$"))
            text += " & " + regex(f"(?:{inner})".join(ends))
        if (quote := self._lark.marker(self._quote)) == literal(self._quote):  # the lexer must see where it ends
            return self._lark.terminal(f"{quote} ({text}) {quote}")
        return f"{quote} {self._lark.terminal(text)} {quote}"

    def _array(self, schema: Mapping[str, Any]) -> str:
        least, most = int(schema.get("minItems", 0)), schema.get("maxItems")
        if first := [self.value(one) for one in schema.get("prefixItems", ())]:
            self._lark.unenforced |= {"minItems"} if least > len(first) else set()
            return '"[" ' + ' "," '.join(first[:most]) + ' "]"'
        if most == 0 or schema.get("items") is False:
            return '"[" "]"'
        item = self.value(schema.get("items"))
        more = "" if most == 1 else f'("," {item}){{{max(least - 1, 0)},{"" if most is None else int(most) - 1}}}'
        return f'"[" ({item} {more}){"?" * (least == 0)} "]"'

    def _object(self, schema: Mapping[str, Any]) -> str:
        """Its keys are in the order of the alphabet, as the templates write them."""
        required, others = schema.get("required", ()), schema.get("additionalProperties", True)
        properties = dict.fromkeys(required, others) | schema.get("properties", {})
        if not properties and others is not False:
            member = self._lark.rule(f'/[\\w.-]+( [\\w.-]+)*/ ":" {self.value(others)}')
            return f'"{{" ({member} ("," {member})*)? "}}"'
        first = later = '"}"'  # what is left before any member, and after one
        for key in sorted((key for key, one in properties.items() if one is not False), key=str.lower, reverse=True):
            member = f"{literal(f'{key}:')} {self.value(properties[key])} {later}"
            skipping = ("", "") if key in required else (f" | {first}", f" | {later}")
            first, later = self._lark.rule(member + skipping[0]), self._lark.rule(f'"," {member}{skipping[1]}')
        return f'"{{" {first}'

    def _constant(self, value: Any) -> str:
        if isinstance(value, str):
            quote = self._lark.marker(self._quote)
            return f"{quote} {literal(value) if value else ''} {quote}"
        if isinstance(value, list):
            return '"[" ' + ' "," '.join(map(self._constant, value)) + ' "]"'
        if isinstance(value, dict):
            members = (f"{literal(f'{key}:')} {self._constant(one)}" for key, one in value.items())
            return '"{" ' + ' "," '.join(members) + ' "}"'
        return self._lark.json({"const": value})
