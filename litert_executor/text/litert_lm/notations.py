"""The notations in which LiteRT-LM writes tools, arguments and results for two model types.

Their templates get those as finished text. Each notation has LiteRT-LM's oddities too, so that the prompts are equal.
"""

import abc
from collections.abc import Mapping
from typing import Any

from litert_executor.text.calls import gemma

_PYTHON_TYPES = {"boolean": "bool", "integer": "int", "number": "float", "string": "str", "object": "dict"}
_SCHEMA_TYPES = (*_PYTHON_TYPES, "array", "null")


class Notation(abc.ABC):
    @abc.abstractmethod
    def tool(self, function: Mapping[str, Any]) -> str:
        """The declaration of a tool."""

    @abc.abstractmethod
    def value(self, value: Any) -> str:
        """An argument of a call."""

    @abc.abstractmethod
    def result(self, part: Mapping[str, Any]) -> str:
        """A part of a tool's message, which has a `name` and a `response`."""


class PythonNotation(Notation):
    """For Gemma 3 and 3n."""

    def tool(self, function: Mapping[str, Any]) -> str:
        schema = _mapping(function.get("parameters"))
        properties = _mapping(schema.get("properties"))
        parameters = []
        docstring = f"{function['description']}\n" if "description" in function else ""
        if "properties" in schema:
            docstring += "\n  Args:\n"
        for name, parameter in properties.items():
            default = "" if name in (schema.get("required") or ()) else " | None = None"
            parameters.append(f"    {name}: {self._type(parameter)}{default},")
            docstring += f"    {name}"
            if "description" in _mapping(parameter):
                docstring += f": {parameter['description']}\n"
        listed = "\n" + "\n".join(parameters) + "\n" if "properties" in schema else ""
        body = f'  """{docstring}  """\n' if docstring else ""
        return f"def {function['name']}({listed}) -> dict:\n{body}"

    def value(self, value: Any) -> str:
        match value:
            case {"type": str(name), **fields}:
                return name + "(" + ", ".join(f"{key}={self.value(item)}" for key, item in fields.items()) + ")"
            case dict():
                return "{" + ", ".join(f'"{key}": {self.value(item)}' for key, item in value.items()) + "}"
            case list():
                return "[" + ", ".join(map(self.value, value)) + "]"
        return f'"{value}"' if isinstance(value, str) else repr(value)

    def result(self, part: Mapping[str, Any]) -> str:
        return self.value(part["response"])

    def _type(self, schema: object) -> str:
        match schema:
            case {"type": "array"}:
                return f"list[{self._type(_mapping(schema).get('items'))}]"
            case {"type": str(name)}:
                return _PYTHON_TYPES.get(name, "Any")
        return "Any"


class FunctionGemmaNotation(Notation):
    def tool(self, function: Mapping[str, Any]) -> str:
        fields = {key: item for key, item in function.items() if key != "name"}
        return f"declaration:{function['name']}{self.value(_with_capital_types(fields))}"

    def value(self, value: Any) -> str:
        return gemma.FUNCTION_GEMMA.spelled(value)

    def result(self, part: Mapping[str, Any]) -> str:
        if "name" not in part:
            return self.value(part)
        rest = {key: item for key, item in part.items() if key != "name"}
        return f"{part['name']}{self.value(part['response'] if isinstance(part['response'], dict) else rest)}"


def _with_capital_types(schema: Any) -> Any:
    if isinstance(schema, list):
        return list(map(_with_capital_types, schema))
    if not isinstance(schema, dict):
        return schema
    return {
        key: item.upper() if key == "type" and item in _SCHEMA_TYPES else _with_capital_types(item)
        for key, item in schema.items()
    }


def _mapping(value: object) -> Mapping[str, Any]:
    """A schema may also be true or false."""
    return value if isinstance(value, Mapping) else {}
