"""Checks the text of a schema or a regular expression, before any model is loaded."""

import json
from collections.abc import Mapping

from litert_executor.errors import OptionError
from litert_executor.sampling import schema_depth

_MOST_CHARACTERS = 1 << 20
_MOST_DEPTH = 1000


def schema_text(schema: object) -> str:
    try:
        content = json.loads(checked_source("json_schema", schema)) if isinstance(schema, str) else schema
        if not isinstance(content, Mapping):
            raise OptionError(
                f"json_schema must be a JSON object, as a dict or as text, not {type(content).__name__}.",
                option="json_schema",
            )
        text = checked_source("json_schema", json.dumps(dict(content), allow_nan=False, ensure_ascii=False))
        if (depth := schema_depth.depth(json.loads(text, parse_int=_check_exact))) > _MOST_DEPTH:
            raise OptionError(
                f"json_schema is nested {depth:,} levels deep, counting what each $ref leads to, and the limit is "
                f"{_MOST_DEPTH:,}. Shorten its chains of references.",
                option="json_schema",
            )
        return text
    except (TypeError, ValueError, RecursionError) as error:
        raise OptionError(f"json_schema is not valid JSON ({error}). Correct it.", option="json_schema") from None


def _check_exact(digits: str) -> None:
    """Refuses a large integer. llguidance 1.9 holds numbers as doubles, so it would write a neighbour of this one."""
    if abs(int(digits)) > 2**53:
        raise OptionError(
            f"json_schema holds {digits}, but only integers up to 2**53 are exact. Use a string, or a smaller bound.",
            option="json_schema",
        )


def checked_source(name: str, text: object) -> str:
    if not isinstance(text, str):
        raise OptionError(f"{name} must be a string, not {type(text).__name__}.", option=name)
    if len(text) > _MOST_CHARACTERS:
        raise OptionError(
            f"{name} has {len(text):,} characters, and the limit is {_MOST_CHARACTERS:,}. Shorten it.", option=name
        )
    return text
