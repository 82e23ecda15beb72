"""The schema of a tool's arguments, and the check of a finished call against it."""

import json
import logging
import re
from collections.abc import Iterator, Mapping
from typing import Any

import referencing

from litert_executor.errors import Error, first_line
from litert_executor.structured.grammar import Normalizer, end
from litert_executor.structured.numbers import exact
from litert_executor.structured.schema import Schema, checked_source, has_listed_items, read_schema
from litert_executor.structured.syntax import JsonSyntax

_LOGGER = logging.getLogger(__name__)
_LONGEST_QUOTE = 2000  # characters of a call that an error repeats


class ToolSchema:
    """The schema of one tool. What no grammar can enforce is checked once a call is whole."""

    def __init__(self, function: Mapping[str, Any]) -> None:
        self.name = function["name"]
        self._is_checked = function.get("strict") is not False
        self.schema = read_arguments_schema(function)
        if self.schema.malformed:
            _LOGGER.warning(
                "%s has a part that means nothing, and is left out: %s.", _title(function), self.schema.malformed[0]
            )

    def checked(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """The arguments, with each integer as an int. Raises if they do not fit."""
        try:
            fault = self._fault(arguments) if self._is_checked else None
        except RecursionError:
            fault = "they are nested too deeply to check"
        if fault:
            raise Error(
                f"The model called {self.name} with {json.dumps(arguments, ensure_ascii=False):.{_LONGEST_QUOTE}}, "
                f"which does not fit its schema: {fault}. Try again, or simplify the schema. "
                'A tool with "strict": false gets such calls as they are.'
            )
        text = json.dumps(arguments)
        if ".0" not in text or not self.schema.contains(arguments):
            return arguments
        return json.loads(Normalizer(JsonSyntax().value(self.schema.root_shapes, end())).add(text))

    def _fault(self, arguments: Mapping[str, Any]) -> str | None:
        """Why the arguments do not fit, or None if they do."""
        fits = self.schema.contains(arguments)
        if fits and not self.schema.unenforced:
            return None
        try:
            fault = next(_validator(self.schema).iter_errors(arguments), None)
        except Exception as error:  # jsonschema takes a schema to be valid, and fails in any way on one that is not
            cause = "a `pattern` is not in Python's syntax" if isinstance(error, re.error) else "it is malformed"
            return f"they cannot be checked, since {cause} ({first_line(error)})"
        if fault:
            return f"{fault.message:.{_LONGEST_QUOTE}} (`{fault.validator}`, at {fault.json_path})"
        return None if fits else "a string does not have its `format` or `pattern`"


def read_arguments_schema(function: Mapping[str, Any]) -> Schema:
    """Compiles the schema of a tool's arguments."""
    text = checked_source("tools", json.dumps(_arguments_schema(function), ensure_ascii=False))
    return read_schema(text, _title(function), "tools", is_checked_afterwards=function.get("strict") is not True)


def _title(function: Mapping[str, Any]) -> str:
    return f"The schema of the tool {function['name']:.100}"


def _arguments_schema(function: Mapping[str, Any]) -> dict[str, Any]:
    """The schema of a tool's arguments: an object with only the listed properties, unless the tool allows others."""
    given = function.get("parameters")
    schema = dict(given if isinstance(given, dict) else {}) | {"type": "object"}
    listed = schema.get("properties")
    required = schema.get("required", [])
    is_plain = not schema.keys() & {"allOf", "anyOf", "oneOf", "$ref", "patternProperties", "if", "dependentSchemas"}
    if is_plain and isinstance(listed, dict) and isinstance(required, list):
        lists_required = all(isinstance(name, str) and name in listed for name in required)
        schema.setdefault("additionalProperties", not lists_required)
    return schema


def _validator(schema: Schema) -> Any:
    """A `jsonschema` validator that agrees with the grammar on `multipleOf` and `pattern`."""
    import jsonschema  # slow to import

    def multiple_of(validator: Any, step: float, value: Any, part: Any) -> Iterator[Exception]:
        """jsonschema 4 divides floats, and so takes 0.07 for no multiple of 0.01."""
        if validator.is_type(value, "number") and exact(value) % exact(step):
            yield jsonschema.ValidationError(f"{value} is not a multiple of {step}")

    def pattern(validator: Any, regex: str, value: Any, part: Any) -> Iterator[Exception]:
        """Skips a pattern that the grammar has enforced and that Python cannot compile."""
        try:
            yield from jsonschema.Draft202012Validator.VALIDATORS["pattern"](validator, regex, value, part)
        except re.error:
            if regex not in schema.enforced_patterns:
                raise

    document = schema.document
    default = jsonschema.Draft201909Validator if has_listed_items(document) else jsonschema.Draft202012Validator
    kind = jsonschema.validators.validator_for(document, default)
    kind = jsonschema.validators.extend(kind, {"multipleOf": multiple_of, "pattern": pattern})
    return kind(document, registry=referencing.Registry())  # without a registry, it would fetch remote references
