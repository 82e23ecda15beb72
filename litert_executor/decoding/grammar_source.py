"""Checks the text of a schema or a regular expression, before any model is loaded."""

import json
from collections.abc import Mapping

from drafters.errors import Error

_MOST_CHARACTERS = 1 << 20


def schema_text(schema: object) -> str:
    try:
        content = json.loads(checked_source("json_schema", schema)) if isinstance(schema, str) else schema
        if not isinstance(content, Mapping):
            raise Error(f"json_schema must be a JSON object, as a dict or as text, not {type(content).__name__}.")
        text = checked_source("json_schema", json.dumps(dict(content), allow_nan=False, ensure_ascii=False))
        json.loads(text, parse_int=_check_exact)
        return text
    except (TypeError, ValueError, RecursionError) as error:
        raise Error(f"json_schema is not valid JSON ({error}). Correct it.") from None


def _check_exact(digits: str) -> None:
    """llguidance 1.9 holds numbers as doubles, so it would write a neighbour of this one."""
    if abs(int(digits)) > 2**53:
        raise Error(
            f"json_schema holds {digits}, but only integers up to 2**53 are exact. Use a string, or a smaller bound."
        )


def checked_source(name: str, text: object) -> str:
    if not isinstance(text, str):
        raise Error(f"{name} must be a string, not {type(text).__name__}.")
    if len(text) > _MOST_CHARACTERS:
        raise Error(f"{name} has {len(text):,} characters, and the limit is {_MOST_CHARACTERS:,}. Shorten it.")
    return text
