"""Checks the text of a schema or a regular expression, before any model is loaded."""

import json
import re
from collections.abc import Mapping
from typing import Any

from litert_executor.errors import OptionError, first_line

MOST_CHARACTERS = 1 << 20


def schema_text(schema: object) -> str:
    """A schema as JSON text. It may be given as a dict, as text or as a pydantic class, and in OpenAI's wrapper."""
    if isinstance(schema, type) and hasattr(schema, "model_json_schema"):
        schema = _of_class(schema)
    try:
        content = json.loads(checked_source("json_schema", schema)) if isinstance(schema, str) else schema
        content = _unwrapped(content)
        if not isinstance(content, Mapping):
            raise OptionError(
                f"json_schema must be a JSON object, as a dict or text, or a pydantic class, "
                f"not {type(content).__name__}.",
                option="json_schema",
            )
        return checked_source("json_schema", json.dumps(dict(content), allow_nan=False, ensure_ascii=False))
    except RecursionError:
        raise OptionError("json_schema is nested too deeply. Flatten it.", option="json_schema") from None
    except (TypeError, ValueError) as error:
        raise OptionError(f"json_schema is not valid JSON ({error}). Correct it.", option="json_schema") from None


def _of_class(model: Any) -> object:
    from litert_executor.structured.pydantic_schemas import ParsableSchema  # slow to import

    try:
        return model.model_json_schema(schema_generator=ParsableSchema)
    except (TypeError, RuntimeError) as error:  # pydantic's errors are of either kind, by its release
        raise OptionError(f"{model.__name__} has no JSON schema: {first_line(error)}", option="json_schema") from None


def _unwrapped(content: object) -> object:
    """The schema within OpenAI's `response_format`, which as a schema itself would allow any JSON."""
    match content:
        case {"type": "json_schema", "json_schema": inner}:
            return _unwrapped(inner)
        case {"schema": inner, **rest} if rest.keys() <= {"name", "description", "strict", "type"}:
            return inner if rest.get("type", "json_schema") == "json_schema" else content
    return content


def checked_source(name: str, text: object) -> str:
    if not isinstance(text, str):
        raise OptionError(f"{name} must be a string, not {type(text).__name__}.", option=name)
    if len(text) > MOST_CHARACTERS:
        raise OptionError(
            f"{name} has {len(text):,} characters, and the limit is {MOST_CHARACTERS:,}. Shorten it.", option=name
        )
    if re.search("[\ud800-\udfff]", text):
        raise OptionError(f"{name} is not valid Unicode. Check its encoding.", option=name)
    return text
